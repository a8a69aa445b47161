"""A converted model and its weights. With tf2onnx's `large_model`, they stay in a table and are saved as a zip."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto, TensorProto
from tf2onnx.graph import ExternalTensorStorage

from tf2onnx_ctpad.common.files import PathLike, atomic_writer
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad.ir.nodes import Array, all_tensors, copied
from tf2onnx_ctpad.ir.scope import ReadExternal
from tf2onnx_ctpad.ir.storage import OnnxFile, save
from tf2onnx_ctpad.ir.weights import WeightStore

MODEL_ENTRY = "__MODEL_PROTO.onnx"
_INLINE_BYTES = 4096


@dataclass(frozen=True)
class ConvertedModel:
    model: ModelProto
    storage: Any  # With `large_model` this is tf2onnx's table of weights, and otherwise it is None.
    outcomes: list[LayerOutcome]

    @property
    def weight_bytes(self) -> int:
        return sum(map(external.byte_count, all_tensors(self.model)))

    def embedded(self) -> ModelProto:
        return self.model if self.storage is None else _embedded(self.model, self.storage)

    def save(self, path: PathLike) -> None:
        if self.storage is None:
            save(OnnxFile(self.model), path)
        else:
            _save_zip(self.model, self.storage, path)


def with_weights(
    model: ModelProto, weights: WeightStore, outcomes: list[LayerOutcome], is_large: bool
) -> ConvertedModel:
    """Move the weights that `model` refers to into it, or into a table beside it if it `is_large`."""
    if is_large:
        return ConvertedModel(model, _from_store(model, weights), outcomes)
    weights.embed(model)
    return ConvertedModel(model, None, outcomes)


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


def _from_store(model: ModelProto, weights: WeightStore) -> Any:
    storage = ExternalTensorStorage()
    for tensor, content in weights.release(model):
        storage.name_to_tensor_data[external.location_of(tensor)] = content
    update_storage(model, storage)
    return storage


def _embedded(model: ModelProto, storage: Any) -> ModelProto:
    result = copied(model)
    for tensor in external.external_tensors(result):
        external.inline(tensor, storage.name_to_tensor_data[external.location_of(tensor)])
    return result


def _save_zip(model: ModelProto, storage: Any, path: PathLike) -> None:
    with atomic_writer(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(MODEL_ENTRY, model.SerializeToString())
        for name, content in storage.name_to_tensor_data.items():
            archive.writestr(name, content)
