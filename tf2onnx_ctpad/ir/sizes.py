"""Symbolic sizes for one scope of an ONNX model."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from tf2onnx_ctpad.ir.nodes import Array, Shape, attribute, is_kind, is_op, traits_of
from tf2onnx_ctpad.shapes import bounds
from tf2onnx_ctpad.shapes.engine import SymbolicSizes
from tf2onnx_ctpad.shapes.expressions import Unknown
from tf2onnx_ctpad.shapes.onnx_operation import OnnxOperation
from tf2onnx_ctpad.shapes.traits import Kind

if TYPE_CHECKING:
    from tf2onnx_ctpad.ir.scope import Scope


class ScopeSizes(SymbolicSizes):
    """Two inputs' axes count as different even if they have one name, since no runtime enforces that they are equal."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope

    @functools.cached_property
    def least_symbols(self) -> dict[Unknown, int]:
        """The least sizes at which no layer is empty, and each reflection has enough to reflect."""
        limits = []
        for node in self._scope.nodes:
            if is_kind(node, Kind.CONVOLUTION, Kind.POOLING):
                limits += [(size, 1) for size in self.shape(node.output[0]) or ()]
            elif is_op(node, "Pad") and attribute(node, "mode") == b"reflect" and len(node.input) < 4:
                pads = attribute(node, "pads") or self.integers(node.input[1]) or []
                widths = map(max, pads, pads[len(pads) // 2 :])
                limits += [
                    (size, width + 1) for size, width in zip(self.shape(node.input[0]) or (), widths, strict=False)
                ]
        return bounds.least_symbols(limits)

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
