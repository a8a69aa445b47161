"""Reading a TIFF by the axes that it states, as OME and ImageJ files do."""

from __future__ import annotations

import contextlib
import html
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data import mapped
from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.media import METRES, Calibration, Media, Range, range_of, upright
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.ir.nodes import Array

# These are tifffile's letters for axes. I and Q stand for pages or axes of which the file says nothing.
_CHANNELS = "CS"
_DEPTHS = "ZIQT"
_ALPHAS = (1, 2)  # These values of the tag ExtraSamples mean transparency.
_NO_DATA = 42113  # GDAL's tag
GEO_SCALE, GEO_TIEPOINTS, GEO_MATRIX = 33550, 33922, 34264
_GEO_TAGS = (GEO_SCALE, GEO_TIEPOINTS, GEO_MATRIX, 34735, 34736, 34737)  # The last three name the projection.
_PREVIEWS = ("Thumbnail", "Label", "Macro")  # A slide scanner stores these beside the slide.


def read_tiff(path: Path, folder: Path | None) -> list[Media]:
    with require("tifffile").TiffFile(path) as file:
        first, *others = file.series
        found = [first, *(item for item in others if _is_picture(item))]
        if folder is None:
            require_room([sum(math.prod(series.shape) for series in found)], str(path))
        if odd := [series.dtype for series in found if series.dtype.kind not in "buif"]:
            raise CtpadError(f"{path} holds values of type {odd[0]}, which no model takes as a picture")
        planes = {(series.shape, series.dtype, len(series.pages)) for series in found}
        if len(found) > 1 and planes == {(first.shape, first.dtype, 1)} and not file.is_ome:
            # A stack that was written page by page has a series for each.
            stack = mapped.allocate([len(found), *first.shape], first.dtype, str(path), folder)
            for plane, series in zip(stack, found, strict=True):
                mapped.copy(_decoded(path, series, folder), plane)
            return list(_images(file, first, stack, "I" + first.axes))
        return [item for series in found for item in _images(file, series, _decoded(path, series, folder), series.axes)]


def _is_picture(series: Any) -> bool:
    return not (series.keyframe.is_reduced or series.keyframe.is_mask or series.name in _PREVIEWS)


def _decoded(path: Path, series: Any, folder: Path | None) -> Array:
    page = series.keyframe
    if page.photometric.name in ("YCBCR", "CIELAB") and "JPEG" not in page.compression.name:  # libtiff makes it RGB.
        decode = require("imagecodecs").tiff_decode
        pages = np.stack([decode(path.read_bytes(), item.index, asrgb=True)[..., :3] for item in series.pages])
        return (pages if series.axes[-1] == "S" else np.moveaxis(pages, -1, 1)).reshape(series.shape)
    try:
        is_large = folder is not None and math.prod(series.shape) * series.dtype.itemsize > mapped.MOST_IN_MEMORY
        return _mapped(path, series, folder) if is_large else np.asarray(series.asarray())
    except (ValueError, ImportError) as error:
        if "imagecodecs" in str(error):
            raise CtpadError(f"{path} needs a decoder ({error}). Run: pip install imagecodecs") from error
        raise


def _mapped(path: Path, series: Any, folder: Path | None) -> Array:
    """Map the file itself, or else decode it strip by strip or tile by tile, once."""
    if series.dataoffset is not None and series.keyframe.is_memmappable and not series.is_multifile:
        return np.memmap(path, series.dtype.newbyteorder(series.parent.byteorder), "r", series.dataoffset, series.shape)
    values = mapped.allocate(series.shape, series.dtype, str(path), folder)
    for page, planes in zip(series.pages, values.reshape(-1, *series.keyframe.shaped), strict=True):
        is_closed = page is not None and page.parent.filehandle.closed  # An OME-TIFF may lie in several files.
        with page.parent.filehandle.open() or page.parent.filehandle if is_closed else contextlib.nullcontext():
            for segment, (sample, *corner, _), _ in _segments(page):
                part = planes[sample][
                    tuple(slice(start, start + size) for start, size in zip(corner, segment.shape, strict=False))
                ]
                part[...] = segment[tuple(map(slice, part.shape))]
                mapped.release(values)
    return values


def _segments(page: Any) -> Iterator[Any]:
    """tifffile's own loop reads hundreds of megabytes ahead. A tile that the file leaves out stays zero."""
    for index, (offset, count) in enumerate(zip(page.dataoffsets, page.databytecounts, strict=True) if page else ()):
        if offset and count:
            page.parent.filehandle.seek(offset)
            content = page.parent.filehandle.read(count)
            yield page.keyframe.decode(content, index, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)


def _calibration(file: Any, page: Any) -> Calibration:
    resolutions = [page.tags.valueof(name) for name in ("YResolution", "XResolution")]
    sizes = (
        dict(zip("YX", (own[1] / own[0] for own in resolutions), strict=True))
        if all(own and all(own) for own in resolutions)
        else {}
    )
    unit, flavour = {2: "inch", 3: "cm"}.get(int(page.tags.valueof("ResolutionUnit", 2)), "") if sizes else "", ""
    timing = {}
    if file.is_ome:
        pixels = re.search(r"<(?:\w+:)?Pixels [^>]*", file.ome_metadata)
        found = dict(re.findall(r'(\w+)="([^"]*)"', html.unescape(pixels[0]) if pixels else ""))
        if "PhysicalSizeX" in found and "PhysicalSizeY" in found:
            units = {letter: _unit(found.get(f"PhysicalSize{letter}Unit", "µm")) for letter in "ZYX"}
            unit = units["X"]
            sizes = {key: _in_unit(float(found.get(f"PhysicalSize{key}", 0)), own, unit) for key, own in units.items()}
        flavour, timing = "ome", {key: value for key, value in found.items() if key.startswith("TimeIncrement")}
    elif file.is_imagej:
        found = file.imagej_metadata
        unit = _unit(str(found.get("unit", ""))) or unit
        sizes["Z"] = _in_unit(float(found.get("spacing", 0)), _unit(str(found.get("zunit", unit))), unit)
        flavour, timing = "imagej", {key: found[key] for key in ("finterval", "fps", "tunit") if key in found}
    if page.tags.valueof("Orientation", 1) > 4 and "X" in sizes:
        sizes |= {"X": sizes["Y"], "Y": sizes["X"]}
    is_known = bool(unit) or any(size not in (0, 1) for size in sizes.values())
    geo_tags = {tag.code: (int(tag.dtype), tag.value) for tag in page.tags if tag.code in _GEO_TAGS}
    spacing = tuple(sizes.get(letter, letter != "Z") for letter in "ZYX") * is_known
    return Calibration(spacing, unit, flavour, timing, geo_tags=geo_tags)


def _unit(stated: str) -> str:
    return "µm" if stated in ("um", "micron", "microns", "\\u00B5m", "\u03bcm") else stated


def _in_unit(size: float, own: str, unit: str) -> float:
    return size if own == unit else size * METRES[own] / METRES[unit] if {own, unit} <= METRES.keys() else 0


def _images(file: Any, series: Any, stored: Array, axes: str) -> Iterator[Media]:
    page = series.keyframe
    # ImageJ's palette only colours intensities for display.
    kind = "MINISBLACK" if file.is_imagej and page.photometric.name == "PALETTE" else page.photometric.name
    no_data = page.tags.valueof(_NO_DATA)
    images, depth = _arranged(stored, axes)
    calibration = _calibration(file, page)
    for image in images:
        values, type_range = _as_seen(upright(image, page.tags.valueof("Orientation", 1)), page, kind)
        channels = values.shape[-1]
        yield Media(
            values,
            type_range,
            is_display_range=image.dtype.kind in "bu" and image.itemsize <= 2,
            is_colour=kind not in ("MINISBLACK", "MINISWHITE") and channels in (3, 4),
            has_alpha=channels == page.samplesperpixel and any(extra in _ALPHAS for extra in page.extrasamples[-1:]),
            depth_letter="T" if depth == "T" else "Z",
            series_letter="T" if "T" in axes and depth != "T" else "Q",
            is_inverted=kind == "MINISWHITE",
            is_unlabelled=depth in ("I", "Q") and channels == 1,
            no_data=float(no_data.replace(",", ".")) if no_data else None,
            calibration=calibration,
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
