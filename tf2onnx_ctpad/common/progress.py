"""How long work tells its caller what it is doing."""

from collections.abc import Callable

Progress = Callable[[str], object]


def quietly(step: str) -> None:
    """For callers that show no progress."""
