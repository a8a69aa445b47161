"""Going through a large array in blocks, so that temporary arrays stay small."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

Block = tuple[slice, ...]
_ELEMENTS = 1 << 16


def blocks(shape: Sequence[int], whole_axis: int | None = None, elements: int = _ELEMENTS) -> Iterator[Block]:
    """Yield indices that cover an array in order, and keep its rank. None of them cuts `whole_axis`."""
    steps = [max(size, 1) for size in shape]
    room = elements // (1 if whole_axis is None else steps[whole_axis])
    for axis in reversed(range(len(shape))):
        if whole_axis is None or axis != whole_axis % len(shape):
            steps[axis] = max(min(steps[axis], room), 1)
            room //= max(shape[axis], 1)
    cuts = (
        [slice(start, start + step) for start in range(0, size, step)] for size, step in zip(shape, steps, strict=True)
    )
    return itertools.product(*cuts)
