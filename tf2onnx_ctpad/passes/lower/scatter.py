"""Scatters with a reduction, for the runtimes that lack it or get it wrong on integers."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, is_op
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.job import Goal, Lowering
from tf2onnx_ctpad.passes.lower.scatter_loops import scatter_by_sorting, scatter_in_rounds
from tf2onnx_ctpad.targets import Feature

_COMBINATIONS = {b"add": "Add", b"mul": "Mul", b"max": "Max", b"min": "Min"}
_NARROW = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16, TensorProto.INT32)
_WIDE = (TensorProto.UINT32, TensorProto.INT64, TensorProto.UINT64)
_INT64 = TensorProto.INT64


def has_reduction(node: NodeProto) -> bool:
    return is_op(node, "ScatterElements", "ScatterND") and attribute(node, "reduction", b"none") != b"none"


@rule(P.ScatterND("data", "indices", "updates"))
def lower_scatter_of_rows(
    op: Ops, node: Node, data: Value, indices: Value, updates: Value, job: Lowering
) -> str | None:
    """A conversion writes each combining scatter so, at any opset. On the CPU, that op's threads can lose an update."""
    if not has_reduction(node.proto):
        return None
    reduction = node.attribute("reduction")
    is_in_opset = op.opset >= (18 if reduction in (b"max", b"min") else 16)
    if (is_in_opset and job.goal is not Goal.CONVERT) or (data.rank, indices.rank, indices.size(1)) != (2, 2, 1):
        return None
    combination, dtype = _COMBINATIONS[reduction], node.output.dtype
    if job.has(Feature.TENSORRT):  # It has no reductions, sorts 3,840 elements at most, and fails on rows of one.
        shape, width = op.Shape(data), op.size(data, 1)
        targets = op.Add(op.Mul(indices, width), op.count_to(width))
        first, second, third = (op.reshape(name, [-1]) for name in (data, targets, updates))
        return op.Reshape(scatter_in_rounds(op, combination, (first, second, third), 0, 1, dtype), shape)
    if is_in_opset and (dtype != _INT64 or reduction == b"add"):  # Other int64 reductions are not exact on CUDA.
        targets = op.Expand(indices, op.Shape(updates))
        return op.ScatterElements(data, targets, updates, name=node.proto.name, axis=0, reduction=reduction)
    return scatter_by_sorting(op, combination, dtype, data, op.squeeze(indices, [1]), updates)


def combines_integers(scope: Scope, node: NodeProto) -> bool:
    """The provider picks its kernel by the size of an element alone."""
    return is_op(node, "ScatterElements") and has_reduction(node) and scope.dtype(node.input[0]) in (*_NARROW, *_WIDE)


def can_combine_as_doubles(scope: Scope, node: NodeProto) -> bool:
    if not combines_integers(scope, node):
        return False
    dtype, reduction = scope.dtype(node.input[0]), attribute(node, "reduction")
    return (dtype in _NARROW and reduction != b"mul") or (dtype, reduction) == (_INT64, b"add")


def combine_as_doubles(scope: Scope, node: NodeProto, build: Builder) -> None:
    """float64 holds 53 bits, so an int64 is added in two halves."""
    data, indices, updates = node.input

    def combined(first: str, second: str) -> str:
        result = build.like(
            node, [build.cast(first, TensorProto.DOUBLE), indices, build.cast(second, TensorProto.DOUBLE)]
        )
        build.nodes[-1].name = result
        return build.as_int64(result)

    if scope.dtype(data) != _INT64:
        build.cast(combined(data, updates), scope.dtype(data))  # Through int64, an overflow wraps as it did.
        return
    base = build.number(1 << 32, _INT64)
    highs = [build.op("Div", value, base) for value in (data, updates)]
    lows = [
        build.op("Sub", value, build.op("Mul", high, base)) for value, high in zip((data, updates), highs, strict=True)
    ]
    build.op("Add", build.op("Mul", combined(*highs), base), combined(*lows))


def can_combine_in_rounds(scope: Scope, node: NodeProto) -> bool:
    return is_op(node, "ScatterElements") and has_reduction(node) and scope.shape(node.input[0]) is not None


def combine_in_rounds(scope: Scope, node: NodeProto, build: Builder) -> None:
    rank = len(scope.shape(node.input[0]) or ())
    combination, axis = _COMBINATIONS[attribute(node, "reduction")], attribute(node, "axis", 0) % rank
    data, indices, updates = node.input
    indices, length = build.as_int64(indices), build.size(data, axis)
    is_from_the_end = build.op("Less", indices, build.number(0, _INT64))
    indices = build.op("Where", is_from_the_end, build.op("Add", indices, length), indices)
    scatter_in_rounds(build, combination, (data, indices, updates), axis, rank, scope.dtype(data))
