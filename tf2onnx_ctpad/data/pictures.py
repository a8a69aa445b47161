"""Reading any picture but a TIFF, through Pillow. imagecodecs takes over where Pillow would keep only 8 bits."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.media import Calibration, Media, range_of, upright
from tf2onnx_ctpad.errors import CtpadError, require, summary
from tf2onnx_ctpad.ir.nodes import Array

# Pillow only identifies these, or would start another program.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_ANIMATIONS = ("AVIF", "GIF", "PNG", "WEBP")  # In other formats, a further frame is a thumbnail or a layer.
_ORIENTATION = 0x0112
# imagecodecs reads these where Pillow cannot, as with a JPEG that has 12 bits or is lossless.
CODECS = {
    b"\xff\xd8\xff": ["jpeg8", "jpegls"],
    b"\xff\x0a": ["jpegxl"],
    b"\0\0\0\x0cJXL ": ["jpegxl"],
    b"II\xbc": ["jpegxr"],
    b"#?RADIANCE": ["rgbe"],
    b"#?RGBE": ["rgbe"],
}
_JPEG_BITS = re.compile(rb"\xff[\xc1-\xc3\xf7]\0[\x0b-\x14]([\x09-\x10])")  # In the header of a frame.
_JPEG_2000_BITS = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # This is one less than their number.


def suffixes() -> set[str]:
    known = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".jxl", ".jxr"}
    with suppress(CtpadError):  # Reading one will say what to install.
        known |= {suffix for suffix, name in require("PIL.Image").registered_extensions().items() if name in _formats()}
    return known


def _formats() -> list[str]:
    pillow = require("PIL.Image")
    pillow.init()
    return [name for name in pillow.ID if name not in _NOT_DECODED]


def read_pictures(path: Path, head: bytes) -> list[Media] | None:
    """Return each frame, or None if the file is no picture."""
    pillow = require("PIL.Image")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)  # Our own limit is checked below.
            image = pillow.open(path, formats=_formats())
    except pillow.UnidentifiedImageError:
        codecs = next((names for signature, names in CODECS.items() if head.startswith(signature)), None)
        return _decoded(path, codecs) if codecs else None
    except pillow.DecompressionBombError as error:
        raise CtpadError(f"{path} is too large: {summary(error)}") from error
    with image:
        count = getattr(image, "n_frames", 1) if image.format in _ANIMATIONS else 1
        require_room([count, image.height, image.width, len(image.getbands())], str(path))
        orientation = image.getexif().get(_ORIENTATION, 1)
        dpi = [float(own) for own in image.info.get("dpi", ())][:: 1 if orientation > 4 else -1]
        calibration = Calibration(tuple(1 / own for own in dpi), "inch") if dpi and all(dpi) else Calibration()
        if count == 1 and (codec := _deep_colour_codec(path, head, image)):
            return [
                replace(item, values=upright(item.values, orientation), calibration=calibration)
                for item in _decoded(path, [codec])
            ]
        frames = require("PIL.ImageSequence").Iterator(image) if count > 1 else [image]
        return [replace(_media(upright(_pixels(frame), orientation)), calibration=calibration) for frame in frames]


def _pixels(image: Any) -> Array:
    if not image.mode.startswith("I") and image.mode not in ("F", "L", "RGB", "RGBA"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    values = np.atleast_3d(np.asarray(image))
    is_widened = image.mode == "I" and image.format in ("PNG", "PPM")  # Their 16 bits come as an int32.
    return values.astype(np.uint16) if is_widened else values


def _deep_colour_codec(path: Path, head: bytes, image: Any) -> str | None:
    if image.mode not in ("LA", "RGB", "RGBA"):
        return None
    if image.format == "PPM" and int(re.sub(rb"#.*", b"", head).split()[3]) > 255:
        raise CtpadError(f"{path} has 16-bit colours, which no decoder here reads from PPM. Save it as PNG or TIFF")
    if image.format == "JPEG2000" or (image.format == "PNG" and head[24] == 16):
        return "png" if image.format == "PNG" else "jpeg2k"
    return None


def _decoded(path: Path, codecs: list[str]) -> list[Media]:
    content = path.read_bytes()
    values = np.atleast_3d(require("imagecodecs").imread(content, codec=codecs))
    require_room(values.shape, str(path))
    frames = [_media(frame) for frame in (values if values.ndim > 3 else [values])]
    pattern = {"jpeg8": _JPEG_BITS, "jpeg2k": _JPEG_2000_BITS}.get(codecs[0])
    if values.dtype == np.uint16 and pattern and (found := pattern.search(content)):
        bits = found[1][0] + (pattern is _JPEG_2000_BITS)
        return [replace(frame, type_range=(0, 2**bits - 1)) for frame in frames]
    return frames


def _media(values: Array) -> Media:
    channels = values.shape[-1]
    is_display_range = values.dtype.kind == "u" and values.itemsize <= 2
    return Media(values, range_of(values.dtype), is_display_range, is_colour=channels > 2, has_alpha=channels in (2, 4))
