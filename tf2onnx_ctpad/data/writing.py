"""Writing a result as `.npy`, TIFF, NIfTI, PNG or WAV, in parts where the format allows it."""

from __future__ import annotations

import gzip
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.common.files import replacing
from tf2onnx_ctpad.data import mapped
from tf2onnx_ctpad.data.media import METRES, Calibration
from tf2onnx_ctpad.data.tiff import GEO_MATRIX, GEO_SCALE, GEO_TIEPOINTS
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.ir.nodes import Array

SUFFIXES = (".npy", ".tif", ".tiff", ".nii", ".nii.gz", ".png", ".wav")
_TILE = 512
_LARGEST_UNTILED = 4096
_LARGEST_PLAIN_TIFF = 2**32 - 2**26


@dataclass(frozen=True)
class Result:
    values: Array
    axes: str  # A letter for each: T for time, Q for another series, Z, Y and X, and last C for the channels.
    calibration: Calibration | None = None  # of the input, whose spatial axes come in this order
    steps: tuple[float, ...] = ()  # For each spatial axis, how many of the input's pixels one of these is wide,
    origins: tuple[float, ...] = ()  # and where among them the first begins.
    sample_rate: int | None = None
    is_colour: bool = False
    depth_axis: int = 0  # Where the input had its slices.

    @property
    def spacing(self) -> list[float]:
        own = self.calibration.spacing if self.calibration else ()
        return [size * step for size, step in zip(own, self.steps, strict=False)]


def suffix_of(path: Path) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def why_unfit(suffix: str, axes: str, channels: int, dtype: np.dtype[Any], sample_rate: float | None) -> str | None:
    """Return why a file of this kind cannot hold such a result."""
    if suffix == ".png" and (axes != "YXC" or channels > 4):
        return "a PNG holds one picture with up to four channels"
    if suffix == ".png" and dtype.kind == "f":
        return "a PNG holds no floats, and the model's ops do not show their range. For a mask, add --labels"
    if suffix == ".wav" and axes != "XC":
        return "a WAV holds one axis of samples"
    if suffix == ".wav" and (not sample_rate or sample_rate % 1 or dtype.name not in ("float32", "float16", "int16")):
        return "a WAV needs floats or int16, and a whole sample rate, which --sample-rate gives"
    return "a picture needs two axes" if suffix not in (".npy", ".wav") and "Y" not in axes else None


def write_array(path: Path, values: Array) -> None:
    with replacing(path) as scratch:
        _fill(scratch, values, lambda: np.lib.format.open_memmap(scratch, "w+", values.dtype, values.shape))


def write_media(path: Path, result: Result) -> None:
    writers = {".png": _write_png, ".wav": _write_wav, ".nii": _write_nifti, ".nii.gz": _write_packed_nifti}
    with replacing(path) as scratch:
        if (suffix := suffix_of(path)) in writers:
            writers[str(suffix)](scratch, result)
        else:
            _write_tiff(scratch, result, is_ome=".ome." in path.name.lower())


def _fill(path: Path, values: Array, open_map: Callable[[], Any]) -> None:
    target = open_map()
    with path.open("r+b") as stream:
        mapped.reserve(stream.fileno(), path.stat().st_size)
    mapped.copy(values, target)
    target.flush()


def _write_png(path: Path, result: Result) -> None:
    values, unit = result.values, result.calibration and METRES.get(result.calibration.unit)
    limits = [(part.min(), part.max()) for part in mapped.parts_of(values)]
    low, high = np.min(limits), np.max(limits)
    if low < 0 or high > (65535 if values.shape[-1] == 1 else 255):
        raise CtpadError(f"a PNG cannot hold values from {low} to {high}. Write a TIFF")
    values = values.astype(
        np.uint16 if high > 255 or (values.dtype == np.uint16 and values.shape[-1] == 1) else np.uint8, copy=False
    )
    image = require("PIL.Image").fromarray(values[..., 0] if values.shape[-1] == 1 else values)
    image.save(
        path, "PNG", **({"dpi": [METRES["inch"] / unit / size for size in result.spacing[::-1]]} if unit else {})
    )


def _write_wav(path: Path, result: Result) -> None:
    values = result.values
    subtype = "FLOAT" if values.dtype.kind == "f" else "PCM_16"  # Floats are not clipped.
    kind = "WAV" if values.size * 4 < _LARGEST_PLAIN_TIFF else "RF64"
    with require("soundfile").SoundFile(path, "w", result.sample_rate, values.shape[1], subtype, format=kind) as sound:
        for block in mapped.cubes(values.shape, 1):
            sound.write(np.ascontiguousarray(values[block], np.float32 if subtype == "FLOAT" else np.int16))
            mapped.release(values)


def _write_packed_nifti(path: Path, result: Result) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        _write_nifti(plain := Path(folder, "plain.nii"), result)
        with plain.open("rb") as source, path.open("wb") as file, gzip.GzipFile("", "wb", 1, file, 0) as packed:
            shutil.copyfileobj(source, packed)


def _write_nifti(path: Path, result: Result) -> None:
    nibabel, source = require("nibabel"), result.calibration and result.calibration.nifti
    spatial = [axis for axis, letter in enumerate(result.axes) if letter in "YX"]
    places = list(range(len(result.steps)))
    if "Z" in result.axes:
        spatial.insert(result.depth_axis, result.axes.index("Z"))
        places.insert(result.depth_axis, places.pop(0))
    values = np.moveaxis(result.values, spatial, range(len(spatial)))
    if len(spatial) == 2 and (values.shape[2:] != (1,) or (source and len(source.get_data_shape()) > 2)):
        values = values[:, :, None]  # The third axis is always space.
    values = values[..., 0] if values.shape[-1] == 1 else values
    dtype = {"bool": np.uint8, "float16": np.float32}.get(values.dtype.name, values.dtype)
    header = (nibabel.Nifti2Header if max(values.shape) > 32767 else nibabel.Nifti1Header)()
    header.set_data_shape(values.shape)
    header.set_data_dtype(dtype)
    to_input = np.eye(4)
    for axis, place in enumerate(places):  # An affine places the centre of each voxel.
        to_input[axis, axis], to_input[axis, 3] = (
            result.steps[place],
            result.origins[place] + (result.steps[place] - 1) / 2,
        )
    if source:
        header["xyzt_units"] = source["xyzt_units"]
        header["pixdim"][4] = source["pixdim"][4] if values.shape[3:] == source.get_data_shape()[3:] else 1
        (sform, s_code), (qform, q_code) = source.get_sform(coded=True), source.get_qform(coded=True)
        best = source.get_best_affine()
        header.set_qform((best if qform is None else qform) @ to_input, int(q_code))
        header.set_sform((best if sform is None else sform) @ to_input, int(s_code) or (0 if q_code else "aligned"))
    else:
        unit = result.calibration and METRES.get(result.calibration.unit)
        zooms = [result.spacing[place] * unit * 1000 or 1 for place in places] if unit and result.spacing else []
        header.set_xyzt_units("mm" if zooms else "unknown")
        header.set_qform(affine := np.diag([*zooms, 1, 1, 1, 1][:4]), "aligned")
        header.set_sform(affine, "aligned")
    with path.open("wb") as stream:
        header.write_to(stream)
    _fill(path, values, lambda: np.memmap(path, dtype, "r+", header.get_data_offset(), values.shape, "F"))


def _write_tiff(path: Path, result: Result, is_ome: bool) -> None:
    tifffile, values, calibration = require("tifffile"), result.values, result.calibration or Calibration()
    dtype = np.dtype(np.uint8) if values.dtype == bool else values.dtype
    spacing = {letter: size for letter, size in zip("XYZ", result.spacing[::-1], strict=False) if size}
    has_plain_unit = calibration.unit in ("", "inch", "cm") and "Z" not in spacing
    is_imagej = not is_ome and calibration.flavour == "imagej" and dtype.char in "BHhf" and "Q" not in result.axes
    is_ome |= not is_imagej and (calibration.flavour == "ome" or (bool(spacing) and not has_plain_unit))
    axes, metadata = result.axes.replace("C", "S"), dict[str, Any]()
    if values.shape[-1] == 1:
        values, axes = values[..., 0], axes[:-1]
    elif is_imagej or is_ome:  # These keep each channel as a plane.
        values, axes = np.moveaxis(values, -1, -3), f"{axes[:-3]}CYX"
    if is_imagej:
        metadata = {"unit": calibration.unit.replace("µ", "u") or None, "spacing": spacing.get("Z")}
    elif is_ome:
        axes = axes.replace("Q", "T" if "T" not in axes else "Q")
        for letter, size in spacing.items() if calibration.unit else ():
            metadata |= {
                f"PhysicalSize{letter}": size,
                f"PhysicalSize{letter}Unit": calibration.unit.replace("inch", "in"),
            }
    if "T" in axes and calibration.flavour == ("imagej" if is_imagej else "ome"):
        metadata |= calibration.timing
    options: dict[str, Any] = {
        "photometric": "rgb" if result.is_colour and "S" in axes else "minisblack",
        "planarconfig": "contig" if "S" in axes else None,
        "metadata": {name: item for name, item in metadata.items() if item} | {"axes": axes},
        "resolution": (1 / spacing["X"], 1 / spacing["Y"]) if spacing else None,
        "resolutionunit": {"inch": "INCH", "cm": "CENTIMETER"}.get(calibration.unit),
        "extratags": list(_geo_tags(result)),
        "imagej": is_imagej,
        "ome": is_ome,
        "bigtiff": values.nbytes > _LARGEST_PLAIN_TIFF and not is_imagej,
    }
    rows = axes.index("Y")
    if is_imagej or max(values.shape[rows : rows + 2]) <= _LARGEST_UNTILED:
        _fill(path, values, lambda: tifffile.memmap(path, shape=values.shape, dtype=dtype, **options))
    else:  # Viewers of slides and maps want tiles. Worker threads would each take in hundreds of megabytes of them.
        options |= {"tile": (_TILE, _TILE), "compression": "zlib", "compressionargs": {"level": 1}, "maxworkers": 1}
        tifffile.imwrite(path, _tiles(values, rows, dtype), shape=values.shape, dtype=dtype, **options)


def _tiles(values: Array, rows: int, dtype: np.dtype[Any]) -> Iterator[Array]:
    for page in (values[index] for index in np.ndindex(values.shape[:rows])):
        for top in range(0, page.shape[0], _TILE):
            for left in range(0, page.shape[1], _TILE):
                yield np.array(page[top : top + _TILE, left : left + _TILE], dtype)
                mapped.release(values)


def _geo_tags(result: Result) -> Iterator[tuple[int, int, int, Any, bool]]:
    """A GeoTIFF's place on the map is kept, at the result's own pixel size."""
    steps, origins = ([*own[::-1][:2], last] for own, last in ((result.steps, 1), (result.origins, 0)))
    for code, (dtype, value) in result.calibration.geo_tags.items() if result.calibration else ():
        if code == GEO_SCALE:
            value = np.multiply(value, steps).tolist()
        elif code == GEO_TIEPOINTS:
            value = ((np.reshape(value, (-1, 6)) - [*origins, 0, 0, 0]) / [*steps, 1, 1, 1]).ravel().tolist()
        elif code == GEO_MATRIX:
            to_input = np.diag([*steps, 1.0])
            to_input[:3, 3] = origins
            value = (np.reshape(value, (4, 4)) @ to_input).ravel().tolist()
        yield code, dtype, 0 if isinstance(value, str) else len(value), value, True
