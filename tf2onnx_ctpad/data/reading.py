"""Reading pictures, sounds and volumes, through the libraries of the `data` extra."""

from __future__ import annotations

import gzip
import warnings
import zlib
from pathlib import Path

import numpy as np

from tf2onnx_ctpad.common.files import PathLike, read_head
from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.media import Recording, own_range
from tf2onnx_ctpad.data.tiff import read_tiff
from tf2onnx_ctpad.errors import CtpadError, require, summary

_PICTURES = (b"\x89PNG", b"\xff\xd8\xff")
_TIFFS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GZIP = b"\x1f\x8b"


def read_recording(path: PathLike) -> Recording:
    head = read_head(path)
    try:
        if head.startswith(_PICTURES):
            return _picture(Path(path))
        if head.startswith(_TIFFS):
            return read_tiff(Path(path))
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
        require_room([image.height, image.width, len(image.getbands())], str(path))
        upright = require("PIL.ImageOps").exif_transpose(image)
        if not upright.mode.startswith("I") and upright.mode not in ("L", "RGB", "RGBA"):
            upright = upright.convert("L" if upright.mode in ("1", "LA") else "RGB")
        values = np.atleast_3d(np.asarray(upright))
    full_scale = (0, 255 if values.dtype.itemsize == 1 else 65535)
    return Recording(path.name, values, full_scale, is_colour=values.shape[-1] > 1, has_alpha=values.shape[-1] == 4)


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
    return Recording(path.name, values.reshape(*spatial, -1), own_range(values), depth_axis=2)
