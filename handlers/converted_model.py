"""A converted model and its weights. With tf2onnx's `large_model`, they stay in a table and are saved as a zip."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto
from tf2onnx.graph import ExternalTensorStorage

from tf2onnx_ctpad.common.files import PathLike, atomic_writer
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import all_tensors, copied
from tf2onnx_ctpad.ir.storage import save
from tf2onnx_ctpad.ir.weights import WeightStore

MODEL_ENTRY = "__MODEL_PROTO.onnx"
_INLINE_BYTES = 4096


@dataclass(frozen=True)
class ConvertedModel:
    model: ModelProto
    storage: Any  # With `large_model` this is tf2onnx's table of weights, and otherwise it is None.

    @property
    def weight_bytes(self) -> int:
        return sum(map(external.byte_count, all_tensors(self.model)))

    def embedded(self) -> ModelProto:
        return self.model if self.storage is None else _embedded(self.model, self.storage)

    def save(self, path: PathLike) -> None:
        if self.storage is None:
            save(OnnxModel(self.model), path)
        else:
            _save_zip(self.model, self.storage, path)


def with_weights(model: ModelProto, weights: WeightStore, storage: Any) -> ConvertedModel:
    """Move the weights that `model` refers to into it, or else all large ones into the table of `storage`."""
    if storage is None:
        weights.embed(model)
        return ConvertedModel(model, None)
    table = storage.name_to_tensor_data
    table.update((external.location_of(tensor), content) for tensor, content in weights.release(model))
    names = UniqueNames(set(table))
    for tensor in all_tensors(model):
        if len(content := tensor.raw_data) > _INLINE_BYTES:
            table[location := names.fresh("ctpad_weights")] = content
            external.point_at(tensor, location=location)
    return ConvertedModel(model, storage)


def new_storage() -> Any:
    return ExternalTensorStorage()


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
