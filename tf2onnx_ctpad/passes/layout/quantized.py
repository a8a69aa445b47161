"""Moving layout nodes onto the integers, since runtimes fuse an op only with a DequantizeLinear right before it."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, require, rule
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.shapes.traits import LAYOUT


@rule(P[LAYOUT](P.DequantizeLinear("q", "scale").named("dequantize")))
def transpose_before_dequantizing(op: Ops, node: Node, dequantize: Node, q: Value, scale: Value) -> str:
    """Transpose(DequantizeLinear(q))  ->  DequantizeLinear(Transpose(q))"""
    require(scale.shape == [] or (scale.rank, scale.size(0)) == (1, 1), "it has a scale for each channel")
    require(q.dtype in (TensorProto.INT8, TensorProto.UINT8), "layout ops lack kernels for its type")
    return op.like(dequantize.proto, [op.like(node.proto, [q, *node.inputs[1:]]), *dequantize.inputs[1:]])
