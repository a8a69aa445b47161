"""tf2onnx's `large_model` format, which keeps weights in a table beside the model and saves both as a zip."""

from __future__ import annotations

import zipfile
from typing import Any

from onnx import ModelProto, TensorProto
from tf2onnx.graph import ExternalTensorStorage

from tf2onnx_ctpad.common.files import PathLike, atomic_writer
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.build import UniqueNames
from tf2onnx_ctpad.graph.nodes import Array, all_tensors, copied
from tf2onnx_ctpad.graph.scope import ReadExternal
from tf2onnx_ctpad.graph.weights import WeightStore

MODEL_ENTRY = "__MODEL_PROTO.onnx"
_INLINE_BYTES = 4096


def reader(storage: Any) -> ReadExternal | None:
    def read(tensor: TensorProto) -> Array:
        return external.to_array(tensor, storage.name_to_tensor_data[external.location_of(tensor)])

    return None if storage is None else read


def update_storage(model: ModelProto, storage: Any) -> None:
    """Move the weights that the pass made into the table, and drop those that it replaced."""
    table = storage.name_to_tensor_data
    names = UniqueNames(set(table))
    for tensor in all_tensors(model):
        if len(content := tensor.raw_data) > _INLINE_BYTES:
            location = names.fresh("ctpad_weights")
            table[location] = content
            external.point_at(tensor, location=location)
    for unused in set(table) - set(map(external.location_of, external.external_tensors(model))):
        del table[unused]


def from_store(model: ModelProto, weights: WeightStore) -> Any:
    storage = ExternalTensorStorage()
    for tensor, content in weights.release(model):
        storage.name_to_tensor_data[external.location_of(tensor)] = content
    update_storage(model, storage)
    return storage


def embedded(model: ModelProto, storage: Any) -> ModelProto:
    result = copied(model)
    for tensor in external.external_tensors(result):
        external.inline(tensor, storage.name_to_tensor_data[external.location_of(tensor)])
    return result


def save_zip(model: ModelProto, storage: Any, path: PathLike) -> None:
    with atomic_writer(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(MODEL_ENTRY, model.SerializeToString())
        for name, content in storage.name_to_tensor_data.items():
            archive.writestr(name, content)
