"""Scatters with a reduction, written as a Loop of plain ones."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto, helper

from tf2onnx_ctpad.ir.build import TO_THE_END, Builder

_INT64 = TensorProto.INT64
_MOST_ROUNDS = 62  # The reach is an int64.


def scatter_by_sorting(build: Builder, combination: str, dtype: int, data: str, places: str, updates: str) -> str:
    """Sort the updates by place, and combine each run of them in a Loop that doubles its reach in every round.

    The last update of a run then holds the result. The others are written to a spare row, which is dropped.
    """
    count = build.op("Shape", places)
    places = build.op("TopK", places, count, axis=0)
    build.nodes[-1].output.append(order := build.name("order"))
    carried = build.op("Gather", updates, order), places, build.number(1, _INT64)
    limits = build.number(_MOST_ROUNDS, _INT64), build.constant(np.array(True))
    totals = build.op("Loop", *limits, *carried, body=_doubling_round(build.inside("round"), combination, dtype))
    build.nodes[-1].output.extend(build.name(role) for role in ("places", "reach"))

    following = build.slice(build.op("Concat", places, build.integers([-1]), axis=0), [1], [TO_THE_END], [0])
    targets = build.op("Where", build.op("Equal", places, following), build.size(data, 0), places)
    combined = build.op(combination, build.op("Gather", data, places), totals)
    with_spare = build.op("Concat", data, build.slice(data, [0], [1], [0]), axis=0)
    return build.slice(build.op("ScatterND", with_spare, build.unsqueeze(targets, [1]), combined), [0], [-1], [0])


def _doubling_round(build: Builder, combination: str, dtype: int) -> GraphProto:
    """Return the Loop body, in which each update absorbs the one `reach` before it if both have the same place."""
    number, goes_on, updates, places, reach = map(build.name, ("number", "condition", "updates", "places", "reach"))
    earlier = build.op("Sub", build.count_to(build.op("Size", places)), reach)
    exists = build.op("Greater", earlier, build.number(-1, _INT64))
    earlier = build.op("Mul", earlier, build.as_int64(exists))
    is_alike = build.op("And", exists, build.op("Equal", build.op("Gather", places, earlier), places))
    combined = build.op(combination, updates, build.op("Gather", updates, earlier))
    result = build.op("Where", build.unsqueeze(is_alike, [1]), combined, updates)
    found = build.reduce("ReduceSum", build.cast(is_alike, TensorProto.FLOAT), [0], keepdims=False)
    results = (
        build.op("Greater", found, build.number(0)),
        result,
        build.op("Identity", places),
        build.op("Add", reach, reach),
    )
    types = [(TensorProto.BOOL, 0), (dtype, 2), (_INT64, 1), (_INT64, 0)]
    return _loop_body(build, number, (goes_on, updates, places, reach), results, types)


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
    unchanged = (
        updates,
        build.op("Reshape", build.count_to(build.op("Size", indices)), build.op("Shape", indices)),
        build.op("Expand", build.number(0, _INT64), build.op("Shape", extended)),
        build.size(data, axis),
    )
    body = _round(build.inside("round"), combination, unchanged, axis, rank, dtype)
    result = build.op("Loop", "", build.constant(np.array(True)), extended, indices, body=body)
    build.nodes[-1].output.append(build.name("unread"))
    return build.op("Slice", result, build.integers([0]), length, build.integers([axis]))


def _round(
    build: Builder, combination: str, unchanged: tuple[str, ...], axis: int, rank: int, dtype: int
) -> GraphProto:
    variables = tuple(map(build.name, ("condition", "totals", "pending")))
    _, totals, pending = variables
    updates, numbers, table, spare = unchanged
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
    )
    types = [(TensorProto.BOOL, 0), (dtype, rank), (_INT64, rank)]
    return _loop_body(build, build.name("number"), variables, results, types)


def _loop_body(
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
