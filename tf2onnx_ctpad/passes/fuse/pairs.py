"""Writing two nodes as the one op that ONNX has for both. This comes last, since the other passes know the pairs."""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import is_op, label
from tf2onnx_ctpad.ir.operands import filling, integers, sliced_axes
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job

# A rule gets the first node and the second, and returns whether it has added their replacement to the builder.
Rule = Callable[[Scope, NodeProto, NodeProto, Builder], bool]


def merge_pairs(root: Scope, job: Job) -> None:
    for scope, second in root.walk():
        if not is_op(second, *_SECOND_OPS) or scope.dtype(second.output[0]) != TensorProto.FLOAT:
            continue
        for name in second.input:
            first = scope.producer(name) if scope.sole_consumer(name) else None
            rule = _RULES.get((first.op_type, second.op_type)) if first and is_op(first, first.op_type) else None
            build = scope.builder(label(second))
            if first and rule and not scope.is_replaced(first) and rule(scope, first, second, build):
                scope.replace(second, build.finish(second.output[0]))
                break


def _other(second: NodeProto, first: NodeProto) -> str:
    return second.input[second.input[0] == first.output[0]]


def _clip(scope: Scope, first: NodeProto, second: NodeProto, build: Builder) -> bool:
    """Max(Min(x, high), low)  ->  Clip(x, low, high)"""
    if len(first.input) != 2 or len(second.input) != 2 or scope.opset < 11:
        return False
    x, limit = sorted(first.input, key=scope.is_stored)
    names = [limit, _other(second, first)][:: 1 if is_op(first, "Max") else -1]
    low, high = (filling(scope, name) if scope.shape(name) == () else None for name in names)
    return low is not None and high is not None and low <= high and bool(build.op("Clip", x, *names))


def _divide(scope: Scope, first: NodeProto, second: NodeProto, build: Builder) -> bool:
    """x * Reciprocal(y)  ->  x / y"""
    return bool(build.op("Div", _other(second, first), first.input[0]))


def _gemm(scope: Scope, first: NodeProto, second: NodeProto, build: Builder) -> bool:
    """MatMul(matrix, w) + b  ->  Gemm(matrix, w, b)"""
    bias = _other(second, first)
    rows, weights = (scope.shape(name) or () for name in first.input)
    is_dense = scope.is_stored(first.input[1]) and scope.is_stored(bias) and scope.shape(bias) == weights[1:]
    if not is_dense or len(rows) != 2 or len(weights) != 2 or is_op(scope.producer(first.input[0]), "DequantizeLinear"):
        return False
    build.op("Gemm", *first.input, bias)
    build.nodes[-1].name = first.name
    return True


def _gather(scope: Scope, first: NodeProto, second: NodeProto, build: Builder) -> bool:
    """Squeeze(Slice(x, i, i + 1))  ->  Gather(x, i)"""
    rank, axes = len(scope.shape(first.input[0]) or ()), integers(scope, second, "axes", 1) or []
    sliced = sliced_axes(scope, first, rank) if rank and len(axes) == 1 and scope.opset >= 11 else None
    if not sliced or list(sliced) != [axes[0] % rank] or (bounds := sliced[axes[0] % rank]) is None:
        return False
    size = (scope.shape(first.input[0]) or ())[axes[0]]
    if bounds.start + 1 != (bounds.end if bounds.end is not None else 0 if bounds.start < 0 else size):
        return False
    return bool(build.op("Gather", first.input[0], build.number(bounds.start, TensorProto.INT64), axis=axes[0] % rank))


_RULES: dict[tuple[str, str], Rule] = {
    ("Max", "Min"): _clip,
    ("Min", "Max"): _clip,
    ("Reciprocal", "Mul"): _divide,
    ("MatMul", "Add"): _gemm,
    ("Slice", "Squeeze"): _gather,
}
_SECOND_OPS = [second for _, second in _RULES]
