"""A model together with its index, which is rebuilt only after an edit."""

from __future__ import annotations

from onnx import ModelProto, numpy_helper

from tf2onnx_ctpad.ir import functions, inference
from tf2onnx_ctpad.ir.build import MakeTensor
from tf2onnx_ctpad.ir.scope import ModelIndex, ReadExternal, Scope


class ModelEditor:
    def __init__(
        self,
        model: ModelProto,
        read_external: ReadExternal | None = None,
        make_tensor: MakeTensor = numpy_helper.from_array,
    ) -> None:
        self.model = model
        self._read_external = read_external
        self._make_tensor = make_tensor
        self._root: Scope | None = None

    @property
    def root(self) -> Scope:
        """The main graph's scope, on which edits are queued."""
        if self._root is None:
            model = self.model
            entered = functions.functions_with_layers(model)
            index = ModelIndex(model, self._read_external, self._make_tensor, entered)
            self._root = Scope(index, model.graph, lambda: inference.infer(model, model.graph))
        return self._root

    def commit(self) -> bool:
        """Apply the queued edits to the model. Return whether there were any."""
        if self._root is None or not self._root.commit():
            return False
        functions.install(self.model, dict(self._root.index.variants.values()))
        self._root = None
        return True
