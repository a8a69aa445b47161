"""Which kind of normalisation takes its statistics over given axes, whatever reshaping lies in between."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.expressions import ONE, Size, product_of

# Each run is a stretch of the flat tensor's axes: whether it is reduced, and its length.
Runs = list[tuple[bool, Size]]


@dataclass(frozen=True)
class Grouping:
    """A kind of normalisation for a tensor of `shape`. Its scale and shift vary along the axes `first` to `last`."""

    shape: Sequence[Size]
    first: int
    last: int
    groups: int  # This counts the groups of channels, and is 0 for a layer normalisation.

    @property
    def sizes(self) -> list[int]:
        return [size.constant for size in self.shape[self.first : self.last + 1]]

    def as_parameter(self, constant: Array, shape: Sequence[Size]) -> Array | None:
        """Return a constant that broadcasts against `shape` as a scale or shift, unless it varies along other axes."""
        if constant.ndim > len(shape):
            return None
        if constant.size == 1:
            return np.full(self.sizes, constant.item(), np.float64)
        full = constant.reshape((1,) * (len(shape) - constant.ndim) + constant.shape)
        behind = product_of(self.shape[self.last + 1 :])
        for begin, end in itertools.combinations(range(len(shape) + 1), 2):
            sizes = [size.value or 0 for size in shape[begin:end]]
            is_place = product_of(shape[end:]) == behind and np.prod(sizes) == np.prod(self.sizes)
            fits = all(given in (1, size) for given, size in zip(full.shape[begin:end], sizes, strict=True))
            if is_place and fits and np.prod(full.shape[begin:end]) == full.size:
                return np.broadcast_to(full.reshape(full.shape[begin:end]), sizes).reshape(self.sizes).astype(float)
        return None


def _merged(runs: Runs) -> Runs:
    stretches = itertools.groupby((run for run in runs if run[1] != ONE), lambda run: run[0])
    return [(is_reduced, product_of(size for _, size in stretch)) for is_reduced, stretch in stretches]


def groupings(shape: Sequence[Size], reshaped: Sequence[Size], axes: set[int]) -> Iterator[Grouping]:
    """Yield the ways to normalise a tensor of `shape` that equal normalising it over `axes` once it is `reshaped`."""
    wanted = _merged([(axis in axes, size) for axis, size in enumerate(reshaped)])
    rank = len(shape)
    if not any(is_reduced for is_reduced, _ in wanted):
        return
    candidates = [*_by_layer(shape, rank - 1, rank - 1), *_by_groups(shape)]
    candidates += [item for first in range(1, rank - 1) for item in _by_layer(shape, first, rank - 1)]
    candidates += _by_layer(shape, 1, 1) if rank > 2 else ()
    yield from (grouping for grouping, runs in candidates if _merged(runs) == wanted)


def _by_layer(shape: Sequence[Size], first: int, last: int) -> Iterator[tuple[Grouping, Runs]]:
    if all(size.value for size in shape[first : last + 1]):
        yield Grouping(shape, first, last, 0), [(first <= axis <= last, size) for axis, size in enumerate(shape)]


def _by_groups(shape: Sequence[Size]) -> Iterator[tuple[Grouping, Runs]]:
    if len(shape) < 3:
        return
    for axis in (len(shape) - 1, 1):
        channels = shape[axis].value or 0
        for groups in (count for count in range(channels, 0, -1) if channels % count == 0):
            runs = [(index > 0, size) for index, size in enumerate(shape)]
            runs[axis : axis + 1] = [(False, Size(groups)), (True, Size(channels // groups))]
            yield Grouping(shape, axis, axis, groups), runs
