"""Weights that are stored beside the model: checked and copied without being loaded."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from onnx import ModelProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array, all_tensors

_CHUNK = 8 << 20
_PAGE = 4096  # Runtimes can map a tensor into memory only from an aligned offset.


@dataclass(frozen=True)
class Extent:
    path: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            for start in range(0, self.length, _CHUNK):
                yield stream.read(min(_CHUNK, self.length - start))


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in all_tensors(model) if is_external(tensor)]


def location_of(tensor: TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def extent_of(tensor: TensorProto, folder: Path) -> Extent:
    """Return where `tensor`'s bytes are. Raise unless they all exist inside `folder`."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = location_of(tensor)
    subject = f"the external data of tensor {tensor.name!r}"
    if not location or "\0" in location:
        raise CtpadError(f"{subject} has no valid location")
    path = (folder / location).resolve()
    if PureWindowsPath(location).anchor or not path.is_relative_to(folder.resolve()):
        raise CtpadError(f"{subject} is outside the model's folder: {location!r}")
    if not path.is_file():
        raise CtpadError(f"{subject} is missing: put {location!r} beside the model")
    size = path.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or byte_count(tensor, size - offset)
    except ValueError:
        raise CtpadError(f"{subject} has a malformed offset or length") from None
    if offset < 0 or length < 0 or offset + length > size:
        raise CtpadError(
            f"{subject} is cut off: it needs bytes {offset} to {offset + length}, but {location!r} has {size}"
        )
    return Extent(path, offset, length)


def byte_count(tensor: TensorProto, otherwise: int = 0) -> int:
    if not TensorProto.FLOAT <= tensor.data_type < TensorProto.BFLOAT16:
        return otherwise  # Newer types may pack several elements into a byte.
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def to_array(tensor: TensorProto, content: bytes) -> Array:
    return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content))


def point_at(tensor: TensorProto, **entries: object) -> None:
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def inline(tensor: TensorProto, content: bytes) -> None:
    tensor.raw_data = content
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def embed(model: ModelProto, folder: Path) -> None:
    for tensor in external_tensors(model):
        inline(tensor, b"".join(extent_of(tensor, folder).chunks()))


def stream_out(tensors: list[TensorProto], folder: Path, stream: BinaryIO) -> list[tuple[int, int]]:
    """Write each tensor's bytes to `stream`, and return their offsets and lengths."""
    places = []
    for tensor in tensors:
        stream.write(bytes(-stream.tell() % _PAGE))
        offset = stream.tell()
        stream.writelines(extent_of(tensor, folder).chunks() if is_external(tensor) else [tensor.raw_data])
        places.append((offset, stream.tell() - offset))
    return places
