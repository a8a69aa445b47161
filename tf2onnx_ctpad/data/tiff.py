"""Reading a TIFF by the axes that it states, as OME and ImageJ files do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.media import Media, Range, range_of, upright
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.ir.nodes import Array

# These are tifffile's letters for axes. I and Q stand for pages or axes of which the file says nothing.
_CHANNELS = "CS"
_DEPTHS = "ZIQT"
_ALPHAS = (1, 2)  # These values of the tag ExtraSamples mean transparency.
_NO_DATA = 42113  # GDAL's tag
_PREVIEWS = ("Thumbnail", "Label", "Macro")  # A slide scanner stores these beside the slide.


def read_tiff(path: Path) -> list[Media]:
    with require("tifffile").TiffFile(path) as file:
        first, *others = file.series
        found = [first, *(item for item in others if _is_picture(item))]
        require_room([sum(math.prod(series.shape) for series in found)], str(path))
        if odd := [series.dtype for series in found if series.dtype.kind not in "buif"]:
            raise CtpadError(f"{path} holds values of type {odd[0]}, which no model takes as a picture")
        planes = {(series.shape, series.dtype, len(series.pages)) for series in found}
        if len(found) > 1 and planes == {(first.shape, first.dtype, 1)} and not file.is_ome:
            # A stack that was written page by page has a series for each.
            return list(_images(file, first, np.stack([_decoded(path, series) for series in found]), "I" + first.axes))
        return [item for series in found for item in _images(file, series, _decoded(path, series), series.axes)]


def _is_picture(series: Any) -> bool:
    return not (series.keyframe.is_reduced or series.keyframe.is_mask or series.name in _PREVIEWS)


def _decoded(path: Path, series: Any) -> Array:
    page = series.keyframe
    if page.photometric.name in ("YCBCR", "CIELAB") and "JPEG" not in page.compression.name:  # libtiff makes it RGB.
        decode = require("imagecodecs").tiff_decode
        pages = np.stack([decode(path.read_bytes(), item.index, asrgb=True)[..., :3] for item in series.pages])
        return (pages if series.axes[-1] == "S" else np.moveaxis(pages, -1, 1)).reshape(series.shape)
    try:
        return np.asarray(series.asarray())
    except (ValueError, ImportError) as error:
        if "imagecodecs" in str(error):
            raise CtpadError(f"{path} needs a decoder ({error}). Run: pip install imagecodecs") from error
        raise


def _images(file: Any, series: Any, stored: Array, axes: str) -> Iterator[Media]:
    page = series.keyframe
    # ImageJ's palette only colours intensities for display.
    kind = "MINISBLACK" if file.is_imagej and page.photometric.name == "PALETTE" else page.photometric.name
    no_data = page.tags.valueof(_NO_DATA)
    images, depth = _arranged(stored, axes)
    for image in images:
        values, type_range = _as_seen(upright(image, page.tags.valueof("Orientation", 1)), page, kind)
        channels = values.shape[-1]
        yield Media(
            values,
            type_range,
            is_display_range=image.dtype.kind in "bu" and image.itemsize <= 2,
            is_colour=kind not in ("MINISBLACK", "MINISWHITE") and channels in (3, 4),
            has_alpha=channels == page.samplesperpixel and any(extra in _ALPHAS for extra in page.extrasamples[-1:]),
            is_unlabelled=depth in ("I", "Q") and channels == 1,
            no_data=float(no_data.replace(",", ".")) if no_data else None,
        )


def _arranged(values: Array, axes: str) -> tuple[list[Array], str | None]:
    """Return a [depth,] height, width, channels image for each index of any other axes, and the depth's letter."""
    long = [axis for axis, letter in enumerate(axes) if values.shape[axis] > 1 and letter not in f"{_CHANNELS}YX"]
    channels = [axis for axis, letter in enumerate(axes) if letter in _CHANNELS]
    long.sort(key=lambda axis: (_DEPTHS + axes[axis]).index(axes[axis]))
    if not channels and [axes[axis] for axis in long] == ["Q", "Q"] and values.ndim == 4:
        shortest = min((3, 0, 1), key=values.shape.__getitem__)  # A bare array is a volume with channels.
        return [np.moveaxis(values, shortest, -1)], "Z"
    spatial = [*long[:1], *(axes.index(letter) for letter in "YX" if letter in axes)]
    others = [axis for axis in range(values.ndim) if axis not in (*spatial, *channels)]
    values = values.transpose(*others, *spatial, *channels)
    images = (values[index] for index in np.ndindex(values.shape[: len(others)]))
    return [image.reshape(*image.shape[: len(spatial)], -1) for image in images], axes[long[0]] if long else None


def _as_seen(values: Array, page: Any, kind: str) -> tuple[Array, Range | None]:
    """Return the values as brightness or colours, and the range of their type."""
    if kind == "PALETTE" and values.shape[-1] == 1:
        return page.colormap.T[values[..., 0].astype(int)], (0, 255 if page.colormap.max() < 256 else 65535)
    if values.dtype.kind not in "bu" or values.dtype.itemsize > 2:
        return values, range_of(values.dtype)
    top = min(2 ** int(np.max(page.bitspersample)), 256**values.itemsize) - 1
    values = values.astype(np.uint8) if values.dtype == bool else values
    if kind == "SEPARATED" and values.shape[-1] == 4:  # These are the four inks of a print.
        return (top - values[..., :3]) * (1 - values[..., 3:] / np.float32(top)), (0, top)
    return (top - values if kind == "MINISWHITE" else values), (0, top)
