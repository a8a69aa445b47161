"""Reading pictures, sounds and volumes, through the libraries of the `data` extra."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

import numpy as np

from tf2onnx_ctpad.common.files import PathLike, read_head
from tf2onnx_ctpad.data import mapped
from tf2onnx_ctpad.data.media import Calibration, Media, range_of
from tf2onnx_ctpad.data.pictures import read_pictures
from tf2onnx_ctpad.data.tiff import read_tiff
from tf2onnx_ctpad.errors import CtpadError, require, summary

FORMATS = ".npy, .npz, a picture, a sound or NIfTI"
SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64", ".sph")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FRAMES_AT_ONCE = 1 << 20
_GZIP = b"\x1f\x8b"
_SOUNDS = (b"fLaC", b"OggS", b"ID3", b"FORM")


def read_media(location: PathLike, folder: Path | None = None) -> list[Media]:
    """Return all that a file holds, such as each frame of an animation or each point in time of a microscope's.

    Given a `folder`, a large file is mapped, or decoded into a file there, and has no limit on its size.
    """
    path, head = Path(location), read_head(location)
    try:
        if head.startswith(TIFF_SIGNATURES):
            return read_tiff(path, folder)
        start = zlib.decompressobj(31).decompress(head, 400) if head.startswith(_GZIP) else head
        if start[344:347] == b"n+1" or start[4:7] == b"n+2":
            return [_volume(path, folder, is_second_version=start[4:7] == b"n+2", is_packed=head.startswith(_GZIP))]
        is_sound = head[8:12] == b"WAVE" or head.startswith(_SOUNDS)
        if not is_sound and (pictures := read_pictures(path, head)):
            return pictures
        if is_sound or path.suffix.lower() in SOUND_SUFFIXES:
            return [_sound(path, folder)]
    except CtpadError:
        raise
    except Exception as error:  # Each library raises its own kinds of error.
        raise CtpadError(f"{path} is cut off or damaged: {summary(error)}") from error
    raise CtpadError(
        f"{path} is damaged, or is not {FORMATS} in a format that we read. "
        "Pickles are refused, since loading one can run code"
    )


def _sound(path: Path, folder: Path | None) -> Media:
    with require("soundfile").SoundFile(str(path)) as sound:
        values, count = mapped.allocate([sound.frames, sound.channels], np.float32, str(path), folder), 0
        while read := len(sound.read(out=values[count : count + _FRAMES_AT_ONCE])) if count < len(values) else 0:
            count += read
            mapped.release(values)
        if not count:
            raise CtpadError(f"{path} holds no samples")
        return Media(values[:count], (-1, 1), is_display_range=True, sample_rate=sound.samplerate)


def _volume(path: Path, folder: Path | None, is_second_version: bool, is_packed: bool) -> Media:
    nibabel = require("nibabel")
    kind = nibabel.Nifti2Image if is_second_version else nibabel.Nifti1Image
    with gzip.open(path) if is_packed else path.open("rb") as stream:  # nibabel.load would go by the name.
        holder = nibabel.FileHolder(fileobj=stream)
        image = kind.from_file_map({"header": holder, "image": holder}, mmap=False)
        stored, shape = image.dataobj, image.shape
        if stored.dtype.kind not in "iuf":
            raise CtpadError(f"{path} holds values of type {stored.dtype}, which no model takes as a volume")
        dtype = stored.dtype.newbyteorder("=") if (stored.slope, stored.inter) == (1, 0) else np.float32
        values = mapped.allocate(shape[::-1], dtype, str(path), folder).T  # The file has its first axis fastest.
        for index in np.ndindex(shape[:1:-1]):
            values[(..., *index[::-1])] = stored[(..., *index[::-1])]
            mapped.release(values)
    unit = {"micron": "µm", "meter": ""}.get(image.header.get_xyzt_units()[0], "mm")
    calibration = Calibration(tuple(map(float, image.header.get_zooms()[:3])), unit, nifti=image.header)
    return Media(
        values.reshape(*shape[:3], -1, order="F"), range_of(values.dtype), depth_axis=2, calibration=calibration
    )
