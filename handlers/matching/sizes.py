"""Symbolic sizes for one of tf2onnx's graphs, while most of its nodes are still TensorFlow's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.engine import SymbolicSizes
from tf2onnx_ctpad.shapes.onnx_operation import OnnxOperation
from tf2onnx_ctpad.shapes.operation import Operation
from tf2onnx_ctpad.shapes.tensorflow_operation import TensorFlowOperation
from tf2onnx_ctpad.shapes.traits import ONNX_OPS, TENSORFLOW_OPS, UNKNOWN_OP
from tf2onnx_ctpad_handlers import Graph, Node

if TYPE_CHECKING:
    from tf2onnx_ctpad_handlers.matching.context import Match


class GraphSizes(SymbolicSizes):
    def __init__(self, graph: Graph, matches: Mapping[Node, Match]) -> None:
        super().__init__()
        self.graph = graph
        self._matches = matches

    def producer(self, tensor: str) -> Operation | None:
        node = self.graph.get_node_by_output(tensor)
        if node is None:
            return None
        # tf2onnx marks the nodes that its rewriters have already made ONNX's as those to be skipped.
        operation, table = (OnnxOperation, ONNX_OPS) if node.need_skip() else (TensorFlowOperation, TENSORFLOW_OPS)
        own_rule = self._matches[node].shape if node in self._matches else None
        traits = table.get(node.type, UNKNOWN_OP)
        return operation(self, node.type, traits, node.input, node.output, node.get_attr_value, own_rule)

    def declared_shape(self, tensor: str) -> list[int | None] | None:
        shape = self.graph.get_shape(tensor)
        return None if shape is None else [size if size >= 0 else None for size in shape]

    def dtype(self, tensor: str) -> int | None:
        dtype: int | None = self.graph.get_dtype(tensor)
        return dtype

    def constant(self, tensor: str) -> Array | None:
        node = self.graph.get_node_by_output(tensor)
        return node.get_tensor_value(as_list=False) if node is not None and node.is_const() else None
