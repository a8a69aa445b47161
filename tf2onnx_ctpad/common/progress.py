"""The callback through which slow work reports its progress."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, step: str, done: int = 0, total: int = 0) -> object:
        """Report the step that starts now. One that goes through many items also says how far it has got."""


def quietly(step: str, done: int = 0, total: int = 0) -> None:
    """Ignore a progress report."""
