"""Symbolic sizes for one scope of an ONNX model."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from tf2onnx_ctpad.graph.nodes import Array, Shape, attribute, traits_of
from tf2onnx_ctpad.symbolic.engine import SymbolicSizes
from tf2onnx_ctpad.symbolic.onnx_operation import OnnxOperation

if TYPE_CHECKING:
    from tf2onnx_ctpad.graph.scope import Scope


class ScopeSizes(SymbolicSizes):
    """Two inputs' axes count as different even if they have one name, since no runtime enforces that they are equal."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope

    def producer(self, tensor: str) -> OnnxOperation | None:
        node = self._scope.producer(tensor)
        if node is None:
            return None
        read_attribute = functools.partial(attribute, node)
        return OnnxOperation(self, node.op_type, traits_of(node), list(node.input), list(node.output), read_attribute)

    def declared_shape(self, tensor: str) -> Shape | None:
        return self._scope.shape(tensor)

    def dtype(self, tensor: str) -> int:
        return self._scope.dtype(tensor)

    def constant(self, tensor: str) -> Array | None:
        return self._scope.constant(tensor)
