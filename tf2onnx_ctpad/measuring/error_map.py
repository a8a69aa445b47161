"""Reducing an output's errors to something that can be drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array

_LIMIT = 384
_MOST_CHANNELS = 16  # The most channels that an output with one spatial axis is taken to have.


@dataclass(frozen=True)
class ErrorMap:
    values: Array  # It has one axis for a line, and two for a picture.
    caption: str
    actual: Array  # The same part of the model's output, with a last axis of 1 or 3 colours.
    expected: Array


def error_map(errors: Array, actual: Array, expected: Array) -> ErrorMap:
    """Keep the worst batch item, the worst channel at each position, and in 3D the slice with the worst element."""
    notes = []
    stacked = np.stack([errors, actual, expected], dtype=np.float32, casting="unsafe")
    if errors.ndim < 3:
        stacked = stacked.reshape(3, -1, 1)
    else:
        item = _worst(stacked[0])
        stacked = stacked[:, item]
        # Outputs do not say their layout. Channels are nearly always the shorter of the two candidates.
        if errors.ndim == 3 and min(errors.shape[1:]) > _MOST_CHANNELS:
            stacked = stacked[..., None]  # It is a label map or a spectrogram.
        elif errors.shape[1] < errors.shape[-1]:
            stacked = np.moveaxis(stacked, 1, -1)
        notes.append(f"batch item {item}, worst channel")
    while stacked.ndim > 4:
        index = _worst(stacked[0])
        notes.append(f"slice {index} of {stacked.shape[1]}")
        stacked = stacked[:, index]
    worst = stacked[0].max(axis=-1)
    is_colour = stacked.ndim == 4 and stacked.shape[-1] == 3
    shown = stacked[1:] if is_colour else stacked[1:, ..., [_worst(np.moveaxis(stacked[0], -1, 0))]]
    notes.append(" x ".join(map(str, worst.shape)))
    for axis, size in enumerate(worst.shape):  # Shrink by the maximum, so that a one-pixel border survives.
        starts = np.arange(0, size, -(-size // _LIMIT))
        worst = np.maximum.reduceat(worst, starts, axis=axis)
        shown = shown.take(starts, axis + 1)
    return ErrorMap(worst, ", ".join(notes), shown[0], shown[1])


def _worst(errors: Array) -> int:
    """Return the index along the first axis that holds the largest error."""
    return int(np.argmax(errors.reshape(len(errors), -1).max(axis=1)))
