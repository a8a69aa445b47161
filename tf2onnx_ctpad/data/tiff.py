"""Reading a TIFF by the axes that it states, as OME and ImageJ files do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.media import Recording, own_range
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.graph.nodes import Array

# These are tifffile's letters for axes. I and Q stand for pages or axes of which the file says nothing.
_CHANNELS = "CS"
_DEPTHS = "ZIQT"
_ALPHAS = (1, 2)  # These values of the tag ExtraSamples mean transparency.


def read_tiff(path: Path) -> Recording:
    with require("tifffile").TiffFile(path) as file:
        series = file.series[0]  # The others are usually thumbnails, or further images.
        page = series.keyframe
        # A stack that was written page by page has a series for each.
        planes = {(other.shape, other.dtype, len(other.pages)) for other in file.series}
        is_stack = len(file.series) > 1 and planes == {(series.shape, series.dtype, 1)} and not file.is_ome
        require_room([len(file.series) if is_stack else 1, *series.shape], str(path))
        if series.dtype.kind not in "buif":
            raise CtpadError(f"{path} holds values of type {series.dtype}, which no model takes as a picture")
        try:
            stored = np.stack([other.asarray() for other in file.series]) if is_stack else series.asarray()
        except (ValueError, ImportError) as error:
            if "imagecodecs" in str(error):
                raise CtpadError(f"{path} needs a decoder ({error}). Run: pip install imagecodecs") from error
            raise
        values, depth, steps = _arranged(stored, "I" * is_stack + series.axes)
        if len(file.series) > 1 and not is_stack:
            steps.append(f"the first of its {len(file.series)} images taken")
        # ImageJ's palette only colours intensities for display.
        kind = "MINISBLACK" if file.is_imagej and page.photometric.name == "PALETTE" else page.photometric.name
        values, full_scale = _as_seen(_upright(values, page.tags.valueof("Orientation", 1)), page, kind)
        is_colour = kind not in ("MINISBLACK", "MINISWHITE") and values.shape[-1] in (3, 4)
        has_alpha = values.shape[-1] == page.samplesperpixel and any(kind in _ALPHAS for kind in page.extrasamples[-1:])
    return Recording(
        path.name,
        values,
        full_scale,
        is_colour=is_colour,
        has_alpha=has_alpha,
        is_unlabelled=depth in ("I", "Q") and values.shape[-1] == 1,
        steps=tuple(steps),
    )


def _arranged(values: Array, axes: str) -> tuple[Array, str | None, list[str]]:
    """Return the values as [depth,] height, width and channels, the letter of the depth, and what was left out."""
    long = [axis for axis, letter in enumerate(axes) if values.shape[axis] > 1 and letter not in f"{_CHANNELS}YX"]
    channels = [axis for axis, letter in enumerate(axes) if letter in _CHANNELS]
    long.sort(key=lambda axis: (_DEPTHS + axes[axis]).index(axes[axis]))
    if not channels and [axes[axis] for axis in long] == ["Q", "Q"]:  # A bare array is a volume with channels.
        order = [1, 2, 3, 0] if values.shape[0] < values.shape[-1] else [0, 1, 2, 3]
        if values.shape[1] < min(values.shape[0], values.shape[-1]):
            order = [0, 2, 3, 1]
        if values.ndim == 4:
            return values.transpose(order), "Z", []
    spatial = [*long[:1], *(axes.index(letter) for letter in "YX" if letter in axes)]
    others = [axis for axis in range(values.ndim) if axis not in (*spatial, *channels)]
    steps = [f"the first of {values.shape[axis]} along its axis {axes[axis]} taken" for axis in long[1:]]
    kept = values.transpose(*others, *spatial, *channels)[(0,) * len(others)]
    return kept.reshape(*kept.shape[: len(spatial)], -1), axes[long[0]] if long else None, steps


def _upright(values: Array, orientation: int) -> Array:
    flipped = {2: [-2], 3: [-3, -2], 4: [-3], 6: [-3], 7: [-3, -2], 8: [-2]}.get(orientation, [])
    values = np.flip(values, tuple(flipped))
    return values.swapaxes(-3, -2) if orientation > 4 else values


def _as_seen(values: Array, page: Any, kind: str) -> tuple[Array, tuple[float, float]]:
    """Return the values as brightness or colours, and their full scale."""
    if kind == "PALETTE" and values.shape[-1] == 1:
        return page.colormap.T[values[..., 0].astype(int)], (0, 255 if page.colormap.max() < 256 else 65535)
    if values.dtype.kind not in "bu" or values.dtype.itemsize > 2:
        return values, own_range(values)
    top = 2 ** int(np.max(page.bitspersample)) - 1
    values = values.astype(np.uint8) if values.dtype == bool else values
    if kind == "SEPARATED" and values.shape[-1] == 4:  # These are the four inks of a print.
        return (top - values[..., :3]) * (1 - values[..., 3:] / np.float32(top)), (0, top)
    return (top - values if kind == "MINISWHITE" else values), (0, top)
