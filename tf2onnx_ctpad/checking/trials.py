"""Inputs together with the reference's outputs for them."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.checking.inputs import BASE_SIZINGS, FeedMaker, InputOptions, Sizing, further_sizings
from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, Runnable

_MOST_ELEMENTS = 1 << 25  # of one input, when we choose its size ourselves


@dataclass(frozen=True)
class Trial:
    feed: Feed
    expected: dict[str, Array]

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in self.feed.items()}


def make_trials(reference: Runnable, options: InputOptions, notes: list[str], most: int = 3) -> list[Trial]:
    """Run the reference at the first size that it accepts, then at a larger and an odd one."""
    feeds = FeedMaker(reference.inputs, options)
    tried: list[dict[str, tuple[int, ...]]] = []
    refusals: list[tuple[str, str]] = []

    def attempt(sizing: Sizing) -> Trial | None:
        shapes = feeds.shapes(sizing)
        if shapes in tried:
            return None
        feed = feeds.make(sizing)
        if tried and any(value.size > _MOST_ELEMENTS for value in feed.values()):
            return None
        tried.append(shapes)
        try:
            return Trial(feed, dict(zip(reference.outputs, reference.run(feed), strict=True)))
        except Exception as error:  # each engine refuses a size with its own kind of error
            refusals.append((", ".join(f"{name}={list(shape)}" for name, shape in shapes.items()), summary(error)))
            return None

    for base in BASE_SIZINGS:
        if first := attempt(base):
            break
    else:
        raise CtpadError(
            f"the reference cannot run on {refusals[0][0]}: {refusals[0][1]}. Give --shape, --value or --data"
        )
    refusals.clear()
    trials = [first, *filter(None, map(attempt, further_sizings(base)[: most - 1]))]
    notes += [f"not tried at {shapes}, which the reference refuses" for shapes, _ in refusals]
    return trials
