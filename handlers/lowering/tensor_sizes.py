"""Symbolic sizes for a tf.Graph."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from onnx import TensorProto

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.engine import SymbolicSizes
from tf2onnx_ctpad.shapes.tensorflow_operation import TensorFlowOperation
from tf2onnx_ctpad.shapes.traits import TENSORFLOW_OPS, UNKNOWN_OP

_ONNX_TYPES = {tf.int32: TensorProto.INT32, tf.int64: TensorProto.INT64, tf.float32: TensorProto.FLOAT}


class TensorSizes(SymbolicSizes):
    def __init__(self, graph: Any) -> None:
        super().__init__()
        self._tensor = graph.get_tensor_by_name

    def producer(self, tensor: str) -> TensorFlowOperation:
        op = self._tensor(tensor).op

        def attribute(name: str, default: Any) -> Any:
            return op.get_attr(name) if name in op.node_def.attr else default

        inputs, outputs = ([item.name for item in tensors] for tensors in (op.inputs, op.outputs))
        return TensorFlowOperation(self, op.type, TENSORFLOW_OPS.get(op.type, UNKNOWN_OP), inputs, outputs, attribute)

    def declared_shape(self, tensor: str) -> list[int | None] | None:
        shape = self._tensor(tensor).shape
        return None if shape.rank is None else list(shape)

    def dtype(self, tensor: str) -> int | None:
        return _ONNX_TYPES.get(self._tensor(tensor).dtype)

    def constant(self, tensor: str) -> Array | None:
        op = self._tensor(tensor).op
        return tf.make_ndarray(op.get_attr("value")) if op.type == "Const" else None
