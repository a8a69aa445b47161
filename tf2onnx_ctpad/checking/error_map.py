"""Reducing an output's errors to something that can be drawn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array

_LIMIT = 384


@dataclass(frozen=True)
class ErrorMap:
    values: Array  # one axis for a line, two for a picture
    caption: str


def error_map(errors: Array) -> ErrorMap:
    """The worst batch item, the worst channel at each position, and for 3D the slice with the worst element."""
    notes = []
    if errors.ndim < 3:
        errors = errors.ravel()
    else:
        item = int(np.argmax(errors.reshape(len(errors), -1).max(axis=1)))
        # Outputs do not say their layout. Channels are nearly always the shorter of the two candidates.
        errors = errors[item].max(axis=0 if errors.shape[1] < errors.shape[-1] else -1)
        notes.append(f"batch item {item}, worst channel")
    while errors.ndim > 2:
        index = int(np.argmax(errors.reshape(len(errors), -1).max(axis=1)))
        notes.append(f"slice {index} of {len(errors)}")
        errors = errors[index]
    notes.append(" x ".join(map(str, errors.shape)))
    for axis, size in enumerate(errors.shape):  # shrink by the maximum, so that a one-pixel border survives
        errors = np.maximum.reduceat(errors, np.arange(0, size, -(-size // _LIMIT)), axis=axis)
    return ErrorMap(errors, ", ".join(notes))
