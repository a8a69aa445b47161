"""The symbolic sizes of `patterns/sizes.py` for a tf.Graph, whose ops are shown to it as tf2onnx's nodes would be."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from onnx import TensorProto

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes

_ONNX_TYPES = {tf.int32: TensorProto.INT32, tf.int64: TensorProto.INT64, tf.float32: TensorProto.FLOAT}


def symbolic_sizes(graph: Any) -> SymbolicSizes:
    return SymbolicSizes(_GraphView(graph))


@dataclass(frozen=True)
class _GraphView:
    graph: Any

    def get_shape(self, tensor: str) -> list[int] | None:
        shape = self.graph.get_tensor_by_name(tensor).shape
        return None if shape.rank is None else [-1 if size is None else size for size in shape]

    def get_dtype(self, tensor: str) -> int | None:
        return _ONNX_TYPES.get(self.graph.get_tensor_by_name(tensor).dtype)

    def get_node_by_output(self, tensor: str) -> _NodeView:
        return _NodeView(self.graph.get_tensor_by_name(tensor).op)


class _NodeView:
    def __init__(self, op: Any) -> None:
        self._op = op
        self.type = op.type
        self.input = [tensor.name for tensor in op.inputs]
        self.output = [tensor.name for tensor in op.outputs]
        self.data_format = self.get_attr_value("data_format", b"NHWC").decode()

    def is_const(self) -> bool:
        return bool(self.type == "Const")

    def need_skip(self) -> bool:
        return False

    def get_tensor_value(self, as_list: bool) -> Array:
        value: Array = tf.make_ndarray(self._op.get_attr("value"))
        return value

    def get_attr_value(self, name: str, default: Any = None) -> Any:
        return self._op.get_attr(name) if name in self._op.node_def.attr else default
