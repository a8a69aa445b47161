"""How one axis is cut into equal tiles, and which part of each tile's result is kept. This is arithmetic alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.receptive_field.sizes import InputAxis

_SIGMA = 1 / 8  # of a window's length, as nnU-Net and MONAI have it


@dataclass(frozen=True)
class OutputAxis:
    axis: int
    scale: Fraction
    length: int  # of one tile's result
    left: int = 0  # So many elements at each end of that are not kept.
    right: int = 0
    origin: Fraction = Fraction(0)  # Where among the input's elements the first begins.
    is_blended: bool = False


@dataclass(frozen=True)
class Piece:
    own: slice  # in the tile's result
    whole: slice
    weights: Array | None = None


@dataclass(frozen=True)
class Cuts:
    axis: InputAxis
    size: int  # of the data
    padded: int
    length: int  # of a tile
    starts: tuple[int, ...]
    outputs: Mapping[str, OutputAxis]
    is_exact: bool = True

    def total(self, name: str) -> int:
        """Return an output's size, without what the padding has added."""
        output = self.outputs[name]
        added = math.floor((self.padded - self.size) * output.scale)
        return max(self._offset(name, len(self.starts) - 1) + output.length - added, 1)

    def positions(self, index: int) -> Array:
        """Return the data's index for each element of a tile. Beyond the end, it is reflected."""
        period = max(2 * self.size - 2, 1)
        places = np.arange(self.starts[index], self.starts[index] + self.length) % period
        return np.where(places < self.size, places, period - places)

    def _offset(self, name: str, index: int) -> int:
        return int(self.starts[index] * self.outputs[name].scale)

    def _seam(self, name: str, index: int) -> int:
        """Return where a tile takes over from the one before."""
        if index in (0, len(self.starts)):
            return index and self.total(name)
        output = self.outputs[name]
        end = self._offset(name, index - 1) + output.length - output.right
        return min((self._offset(name, index) + output.left + end) // 2, self.total(name))

    def piece(self, name: str, index: int) -> Piece:
        output, offset = self.outputs[name], self._offset(name, index)
        if not output.is_blended:
            start, stop = self._seam(name, index), self._seam(name, index + 1)
            return Piece(slice(start - offset, stop - offset), slice(start, stop))
        count = max(min(output.length, self.total(name) - offset), 0)
        places, weights = np.arange(offset, offset + count), _gaussian(output.length)
        sums = np.zeros(count)
        for other in range(max(index - 3, 0), min(index + 4, len(self.starts))):  # Each step is over a third of one.
            inside = places - self._offset(name, other)
            sums += np.where((inside >= 0) & (inside < output.length), weights.take(inside, mode="clip"), 0)
        return Piece(slice(0, count), slice(offset, offset + count), weights[:count] / sums)


@functools.cache
def _gaussian(length: int) -> Array:
    return np.asarray(np.exp(-0.5 * ((np.arange(length) - (length - 1) / 2) / (_SIGMA * length)) ** 2))


def evenly(size: int, length: int, most_step: int, grid: int) -> tuple[int, ...]:
    """Return the fewest starts on the grid, from the first element to the last tile's, at most `most_step` apart."""
    cells = (size - length) // grid
    steps = -(-cells // (most_step // grid)) if cells else 0
    return tuple(cells * index // max(steps, 1) * grid for index in range(steps + 1))


def least_waste(size: int, most: int, overlap: int, grid: int) -> int | None:
    """Return the shortest tile that needs no more tiles than the longest does. It ends on the grid as `size` does."""
    step = (size - overlap + (most - size) // grid * grid) // grid * grid
    if step < grid:
        return None
    count = -(-(size - overlap) // step)
    return overlap + -(-(size - overlap) // (count * grid)) * grid
