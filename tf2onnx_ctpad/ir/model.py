"""An ONNX model together with its weights, wherever they are kept."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto, TensorProto, numpy_helper

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.nodes import Array, all_tensors, copied
from tf2onnx_ctpad.ir.weights import WeightStore


@dataclass(frozen=True)
class OnnxModel:
    """A tensor with external data is in a file beside `path`, or during a conversion in `weights`."""

    proto: ModelProto
    path: Path | None = None
    weights: WeightStore | None = None

    def read(self, tensor: TensorProto) -> Array | None:
        """Return a tensor's value, or None if it is external and the model came without its folder."""
        if not external.is_external(tensor):
            return numpy_helper.to_array(tensor)
        if self.weights:
            return self.weights.read(tensor)
        if self.path is None:
            return None
        return external.to_array(tensor, b"".join(external.extent_of(tensor, self.path.parent).chunks()))

    @property
    def weight_bytes(self) -> int:
        return sum(map(external.byte_count, all_tensors(self.proto)))

    def copy(self) -> OnnxModel:
        return replace(self, proto=copied(self.proto))

    def embedded(self) -> ModelProto:
        """Return a copy that holds all its weights."""
        whole = copied(self.proto)
        for tensor in external.external_tensors(whole):
            if (value := self.read(tensor)) is None:
                raise CtpadError("its weights are not loaded")
            external.inline(tensor, value.tobytes())
        return whole

    def data_files(self) -> set[Path]:
        if self.path is None:
            return set()
        return {external.extent_of(tensor, self.path.parent).path for tensor in external.external_tensors(self.proto)}

    def files(self) -> list[Path]:
        if self.path is None:  # Runtimes look for the external weights of such a model in the current folder.
            return [Path(external.location_of(tensor)) for tensor in external.external_tensors(self.proto)]
        return [self.path, *self.data_files()]
