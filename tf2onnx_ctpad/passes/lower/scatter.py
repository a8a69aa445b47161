"""ScatterElements with a reduction, for the runtimes that lack it or get it wrong on integers."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, is_op
from tf2onnx_ctpad.ir.scope import Scope

_COMBINATIONS = {b"add": "Add", b"mul": "Mul", b"max": "Max", b"min": "Min"}
_NARROW = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16, TensorProto.INT32)
_WIDE = (TensorProto.UINT32, TensorProto.INT64, TensorProto.UINT64)
_INT64 = TensorProto.INT64


def has_reduction(node: NodeProto) -> bool:
    return is_op(node, "ScatterElements", "ScatterND") and attribute(node, "reduction", b"none") != b"none"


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


def scatter_in_rounds(
    build: Builder, combination: str, operands: tuple[str, str, str], axis: int, rank: int, dtype: int
) -> str:
    """Combine the updates with plain scatters. Each round takes one update for each place, until none is left.

    So there are as many rounds as the most updates that one place gets. An update that is done, or must wait, is
    pointed at a spare place behind the data.
    """
    data, indices, updates = operands
    # TensorRT takes no more updates than there are places, so there are as many spare places as updates.
    length, count = (build.slice(build.op("Shape", name), [axis], [axis + 1], [0]) for name in (data, indices))
    zeros = build.op("Expand", build.number(0, _INT64), build.op("Add", count, build.integers([1])))
    extended = build.op("Concat", data, build.op("Gather", data, zeros, axis=axis), axis=axis)
    # These are variables too, since tf2onnx does not see what a body reads from outside.
    unchanged = (
        updates,
        build.op("Reshape", build.count_to(build.op("Size", indices)), build.op("Shape", indices)),
        build.op("Expand", build.number(0, _INT64), build.op("Shape", extended)),
        build.size(data, axis),
    )
    body = _round(build.inside("round"), combination, axis, rank, dtype)
    result = build.op("Loop", "", build.constant(np.array(True)), extended, indices, *unchanged, body=body)
    build.nodes[-1].output.extend(build.name("unread") for _ in (indices, *unchanged))
    return build.op("Slice", result, build.integers([0]), length, build.integers([axis]))


def _round(build: Builder, combination: str, axis: int, rank: int, dtype: int) -> GraphProto:
    variables = tuple(map(build.name, ("condition", "totals", "pending", "updates", "numbers", "table", "spare")))
    _, totals, pending, updates, numbers, table, spare = variables
    chosen = build.op("ScatterElements", table, pending, numbers, axis=axis)
    is_next = build.op("Equal", build.op("GatherElements", chosen, pending, axis=axis), numbers)
    places = build.op("Where", is_next, pending, spare)
    combined = build.op(combination, build.op("GatherElements", totals, places, axis=axis), updates)
    left = build.op("Where", is_next, spare, pending)
    waiting = build.op("ReduceSum", build.cast(build.op("Less", left, spare), TensorProto.FLOAT), keepdims=0)
    results = (
        build.op("Greater", waiting, build.number(0)),
        build.op("ScatterElements", totals, places, combined, axis=axis),
        left,
        *(build.op("Identity", name) for name in variables[3:]),
    )
    types = [(TensorProto.BOOL, 0), *((kind, rank) for kind in (dtype, _INT64, dtype, _INT64, _INT64)), (_INT64, 0)]
    return loop_body(build, build.name("number"), variables, results, types)


def loop_body(
    build: Builder, counter: str, variables: tuple[str, ...], results: tuple[str, ...], types: list[tuple[int, int]]
) -> GraphProto:
    """`types` has the element type and the rank of the condition, and of each further variable."""
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, kind, [None] * rank)
            for name, (kind, rank) in zip(names, types, strict=True)
        ]
        for names in (variables, results)
    )
    first = helper.make_tensor_value_info(counter, _INT64, [])
    return helper.make_graph(build.nodes, build.name("body"), [first, *inputs], outputs)
