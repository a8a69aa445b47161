"""Foreseeing what a run at a size of our own choosing will cost.

The system would end a process that takes too much memory, so this must be known before the run. Shape inference gives
most sizes. The others, such as those that follow from the data, are scaled up from the last run that was measured.
"""

from __future__ import annotations

from contextlib import suppress

from tf2onnx_ctpad.runtime.runnable import Feed, Inspector

_FEWEST_COSTLY_ELEMENTS = 1 << 14  # An input this large is costly, since attention needs memory for its square.
_MOST_INNER_ELEMENTS = 1 << 26  # This limits one tensor.
_SECONDS_TO_BE_REFUSED = 10  # This limits a run whose sizes nothing foretells, since all smaller ones have failed.


def elements_of(feed: Feed) -> int:
    return max((value.size for value in feed.values()), default=0)


class RunCosts:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._measured: tuple[int, dict[str, int]] | None = None  # The input's elements, and those of each tensor.
        self._seconds_for_each_element = 0.0

    def measure(self, feed: Feed) -> dict[str, int]:
        """Return the number of elements of each inner tensor, and remember them."""
        with suppress(Exception):  # Not every engine can show the inside of every model.
            self._measured = elements_of(feed), self._inspector.measured_sizes(feed)
            return self._measured[1]
        return {}

    def note_refusal(self, feed: Feed, seconds: float) -> None:
        is_telling = seconds > 1  # A shorter time may be all start-up.
        self._seconds_for_each_element = seconds / max(elements_of(feed), 1) if is_telling else 0

    def is_affordable(self, feed: Feed) -> bool:
        elements = elements_of(feed)
        if self._measured is None and elements * self._seconds_for_each_element > _SECONDS_TO_BE_REFUSED:
            return False
        earlier, sizes = self._measured or (elements, {})
        growth = max(elements / max(earlier, 1), 1) ** 2
        foreseen = {name: size * growth if growth > 1 else 0 for name, size in sizes.items()}
        if elements < _FEWEST_COSTLY_ELEMENTS and max(foreseen.values(), default=0) <= _MOST_INNER_ELEMENTS:
            return True
        inferred = self._inspector.inferred_sizes(feed)
        return inferred is not None and max((foreseen | inferred).values(), default=0) <= _MOST_INNER_ELEMENTS
