"""Reading pictures, sounds and volumes, through the libraries of the `data` extra."""

from __future__ import annotations

import gzip
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.common.files import PathLike, read_head
from tf2onnx_ctpad.errors import CtpadError, require, summary
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring.arrays import require_room

_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Recording:
    name: str
    values: Array  # Its axes are the spatial ones, then the channels.
    full_scale: tuple[float, float]  # The range of its format, or of its own values if the format has none.
    sample_rate: int | None = None  # Only a sound has one.


def read_recording(path: PathLike) -> Recording:
    head = read_head(path)
    try:
        if head.startswith(_PICTURES):
            return _picture(Path(path))
        if head[:4] in (b"RIFF", b"RIFX", b"RF64") and head[8:12] == b"WAVE":
            return _sound(Path(path))
        start = zlib.decompressobj(31).decompress(head, 400) if head.startswith(_GZIP) else head
        if start[344:347] == b"n+1" or start[4:7] == b"n+2":
            return _volume(Path(path), is_second_version=start[4:7] == b"n+2", is_packed=head.startswith(_GZIP))
    except CtpadError:
        raise
    except Exception as error:  # Each library raises its own kinds of error.
        raise CtpadError(f"{path} is cut off or damaged: {summary(error)}") from error
    raise CtpadError(
        f"{path} is not .npy, .npz, PNG, JPEG, TIFF, WAV or NIfTI. Pickles are refused, since loading one can run code"
    )


def _picture(path: Path) -> Recording:
    pillow = require("PIL.Image")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)  # Our own limit is checked below.
            image = pillow.open(path)
    except pillow.DecompressionBombError as error:
        raise CtpadError(f"{path} is too large: {summary(error)}") from error
    with image:
        count = image.n_frames if image.format == "TIFF" else 1
        require_room([count, image.height, image.width, len(image.getbands())], str(path))
        pages = []
        size = image.size
        for index in range(count):
            image.seek(index)
            if image.size != size:  # This page is a thumbnail, or a level of a pyramid.
                continue
            page = require("PIL.ImageOps").exif_transpose(image)
            if not page.mode.startswith(("I", "F")) and page.mode not in ("L", "RGB", "RGBA"):
                page = page.convert("L" if page.mode in ("1", "LA") else "RGB")
            pages.append(np.atleast_3d(np.asarray(page)))
        is_16_bit_png = image.format == "PNG" and image.mode == "I"  # Older releases of Pillow report it so.
    values = pages[0] if len(pages) == 1 else np.stack(pages)
    if values.dtype.kind == "u" or is_16_bit_png:
        return Recording(path.name, values, (0, 255 if values.dtype.itemsize == 1 else 65535))
    return Recording(path.name, values, _own_range(values))


def _sound(path: Path) -> Recording:
    with require("soundfile").SoundFile(str(path)) as sound:
        require_room([sound.frames, sound.channels], str(path))
        values = sound.read(dtype="float32", always_2d=True)
        if not values.size:
            raise CtpadError(f"{path} holds no samples")
        return Recording(path.name, values, (-1, 1), sound.samplerate)


def _volume(path: Path, is_second_version: bool, is_packed: bool) -> Recording:
    nibabel = require("nibabel")
    kind = nibabel.Nifti2Image if is_second_version else nibabel.Nifti1Image
    with gzip.open(path) if is_packed else path.open("rb") as stream:  # nibabel.load would go by the name.
        holder = nibabel.FileHolder(fileobj=stream)
        image = kind.from_file_map({"header": holder, "image": holder}, mmap=False)
        require_room(image.shape, str(path))
        values = image.get_fdata(dtype=np.float32)
    spatial = values.shape[:3]
    return Recording(path.name, values.reshape(*spatial, -1), _own_range(values))


def _own_range(values: Any) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
