"""A model together with its index, which is rebuilt only after an edit."""

from __future__ import annotations

from onnx import ModelProto

from tf2onnx_ctpad.ir import functions, inference
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.scope import ModelIndex, Scope


class ModelEditor:
    def __init__(self, model: OnnxModel | ModelProto) -> None:
        self.model = model if isinstance(model, OnnxModel) else OnnxModel(model)
        self._root: Scope | None = None
        self._logged: set[str] = set()

    @property
    def root(self) -> Scope:
        """The main graph's scope, on which edits are queued."""
        if self._root is None:
            proto = self.model.proto
            index = ModelIndex(self.model, functions.functions_with_layers(proto), self._logged)
            self._root = Scope(index, proto.graph, lambda: inference.infer(proto, proto.graph))
        return self._root

    def commit(self) -> bool:
        """Apply the queued edits to the model. Return whether there were any."""
        if self._root is None or not self._root.commit():
            return False
        functions.install(self.model.proto, dict(self._root.index.variants.values()))
        self.reindex()
        return True

    def reindex(self) -> None:
        self._root = None


def graph_of(model: OnnxModel | ModelProto) -> Scope:
    """Return the main graph's scope, to ask questions of."""
    return ModelEditor(model).root
