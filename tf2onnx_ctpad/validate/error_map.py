"""Reducing an output's errors to something that can be drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.data.blocks import Block, blocks
from tf2onnx_ctpad.ir.nodes import Array

_LIMIT = 384


@dataclass(frozen=True)
class ErrorMap:
    values: Array  # It has one axis for a line, and two for a picture.
    caption: str
    actual: Array  # The same part of the model's output, with a last axis of 1 or 3 colours.
    expected: Array


def strides(sizes: tuple[int, ...]) -> list[int]:
    """Return the step along each axis that makes a picture small enough to draw."""
    return [-(-size // _LIMIT) for size in sizes]


def shrink_into(small: Array, steps: list[int], block: Block, values: Array) -> None:
    """Shrink one block of a picture by the maximum, so that a border of one pixel survives."""
    places = []
    for axis, (cut, step) in enumerate(zip(block, steps, strict=False)):
        cells = np.arange(cut.start, cut.start + values.shape[axis]) // step
        values = np.maximum.reduceat(values, np.flatnonzero(np.diff(cells, prepend=-1)), axis)
        places.append(slice(cells[0], cells[-1] + 1))
    small[tuple(places)] = np.maximum(small[tuple(places)], values)


def error_map(actual: Array, expected: Array, worst: tuple[int, ...], axis: int | None) -> ErrorMap:
    """Keep the batch item and the slice of the `worst` element, and the worst channel at each position."""
    notes = []
    if expected.ndim < 3:
        pair, channel = [own.reshape(-1, 1) for own in (actual, expected)], 0
    else:
        pair = [own[..., None] if axis is None else np.moveaxis(own, axis, -1) for own in (actual, expected)]
        place = [index for own, index in enumerate(worst) if own != axis]
        channel, count = 0 if axis is None else worst[axis], max(pair[0].ndim - 3, 1)
        notes = [f"batch item {place[0]}, worst channel"]
        notes += [f"slice {index} of {size}" for index, size in zip(place[1:count], pair[0].shape[1:], strict=False)]
        pair = [own[tuple(place[:count])] for own in pair]
    sizes = pair[0].shape[:-1]
    steps = strides(sizes)
    colours = slice(None) if len(sizes) == 2 and pair[0].shape[-1] == 3 else slice(channel, channel + 1)
    shown = [_drawable(own[(*(slice(None, None, step) for step in steps), colours)]) for own in pair]
    errors = np.zeros(shown[0].shape[:-1], np.float32)
    for block in blocks(pair[0].shape, -1):
        with np.errstate(all="ignore"):
            gaps = _drawable(np.abs(pair[0][block].astype(np.float64) - pair[1][block]))
        shrink_into(errors, steps, block, gaps.max(axis=-1))
    return ErrorMap(errors, ", ".join([*notes, " x ".join(map(str, sizes))]), *shown)


def _drawable(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
