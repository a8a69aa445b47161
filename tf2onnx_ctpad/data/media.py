"""A picture, sound or volume as it was read from its file."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array


@dataclass(frozen=True)
class Recording:
    name: str
    values: Array  # Its axes are the spatial ones, then the channels.
    full_scale: tuple[float, float]  # The range of its format, or of its own values if the format has none.
    sample_rate: int | None = None  # Only a sound has one.
    is_colour: bool = False  # Its first three channels are red, green and blue.
    has_alpha: bool = False  # That is its last channel.
    depth_axis: int = 0  # A volume is sliced along this for a 2D model.
    is_unlabelled: bool = False  # The file does not say whether its axes are spatial or channels.
    steps: tuple[str, ...] = ()  # What was left out as it was read.


def own_range(values: Array) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
