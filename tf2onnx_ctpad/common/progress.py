"""The callback through which slow work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str], object]


def quietly(step: str) -> None:
    """Ignore a progress report."""
