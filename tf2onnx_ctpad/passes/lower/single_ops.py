"""Writing two nodes as the one op that ONNX has for both. This comes last, since the other passes know the pairs."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, known, require, rule
from tf2onnx_ctpad.ir.values import Node, Value

_FLOAT = [TensorProto.FLOAT]
_LOW, _HIGH = P.scalar("low"), P.scalar("high")


@rule(P.Max(P.Min("x", _HIGH), _LOW), P.Min(P.Max("x", _LOW), _HIGH), dtypes=_FLOAT, opset=11)
def fuse_clip(op: Ops, x: Value, low: Value, high: Value) -> str:
    """Max(Min(x, high), low)  ->  Clip(x, low, high)"""
    require(known(low.scalar, "a limit") <= known(high.scalar, "a limit"), "its limits cross")
    return op.Clip(x, low, high)


@rule(P.Mul("x", P.Reciprocal("y")), dtypes=_FLOAT)
def fuse_division(op: Ops, x: Value, y: Value) -> str:
    """x * Reciprocal(y)  ->  x / y"""
    return op.Div(x, y)


@rule(P.Add(P.MatMul("x", P.constant("w")).named("dense"), P.constant("b")), dtypes=_FLOAT)
def fuse_gemm(op: Ops, dense: Node, x: Value, w: Value, b: Value) -> str:
    """MatMul(matrix, w) + b  ->  Gemm(matrix, w, b)"""
    require((x.rank, w.rank, b.rank) == (2, 2, 1) and b.size(0) == w.size(1), "Gemm takes matrices and one bias")
    require(not (x.producer and x.producer.is_op("DequantizeLinear")), "runtimes fuse its quantizer with a MatMul")
    return op.Gemm(x, w, b, name=dense.proto.name)


@rule(P.Squeeze(P.Slice("x").named("cut")), dtypes=_FLOAT, opset=11)
def fuse_gather(op: Ops, node: Node, cut: Node, x: Value) -> str:
    """Squeeze(Slice(x, i, i + 1))  ->  Gather(x, i)"""
    sliced = require(cut.sliced_axes(), "the Slice's axes are not known")
    axes = [axis % x.rank for axis in node.integers("axes", 1) or ()]
    require(len(axes) == 1 and list(sliced) == axes, "they do not take the same one axis")
    bounds = require(sliced[axes[0]], "the Slice has computed bounds, or a step")
    end = bounds.end if bounds.end is not None else 0 if bounds.start < 0 else x.size(axes[0])
    require(end == bounds.start + 1, "the Slice is not proved to take one element")
    return op.Gather(x, op.number(bounds.start, TensorProto.INT64), axis=axes[0])


RULES = [fuse_clip, fuse_division, fuse_gemm, fuse_gather]
