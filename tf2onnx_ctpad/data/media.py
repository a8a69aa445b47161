"""A picture, sound or volume as it was read from its file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array

Range = tuple[float, float]
METRES = {"inch": 0.0254, "in": 0.0254, "m": 1.0, "cm": 1e-2, "mm": 1e-3, "µm": 1e-6, "nm": 1e-9, "Å": 1e-10}


@dataclass(frozen=True)
class Calibration:
    """What a file says of its pixels' size and place."""

    spacing: tuple[float, ...] = ()  # along each spatial axis, with 0 where the file does not say
    unit: str = ""
    flavour: str = ""  # A TIFF may be "imagej" or "ome".
    timing: Mapping[str, Any] = field(default_factory=dict)  # That flavour's own entries for the time between frames.
    nifti: Any = None  # its header
    geo_tags: Mapping[int, tuple[int, Any]] = field(default_factory=dict)  # Each has a type and a value.


@dataclass(frozen=True)
class Media:
    values: Array  # Its axes are the spatial ones, then the channels.
    type_range: Range | None  # What its type can hold. Floats have none.
    is_display_range: bool = False  # A viewer shows that range from black to white, as it does for a photo.
    sample_rate: int | None = None  # Only a sound has one.
    is_colour: bool = False  # Its first three channels are red, green and blue.
    has_alpha: bool = False  # That is its last channel.
    depth_axis: int = 0  # A volume is sliced along this for a 2D model.
    depth_letter: str = "Z"  # That axis may also be T, for time.
    series_letter: str = "T"  # What tells it from the file's other images. Q is anything else.
    is_inverted: bool = False  # The file has white as 0.
    is_unlabelled: bool = False  # The file does not say whether its axes are spatial or channels.
    no_data: float | None = None  # The value of a pixel that was not measured.
    calibration: Calibration = field(default_factory=Calibration)


def range_of(dtype: np.dtype[Any]) -> Range | None:
    if dtype.kind == "b":
        return 0, 1
    return (float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def upright(values: Array, orientation: int) -> Array:
    """Turn a picture, whose channels are last, as the orientation tag of Exif and TIFF says."""
    flipped = {2: [-2], 3: [-3, -2], 4: [-3], 6: [-3], 7: [-3, -2], 8: [-2]}.get(orientation, [])
    values = np.flip(values, tuple(flipped))
    return values.swapaxes(-3, -2) if orientation in (5, 6, 7, 8) else values
