"""Scatters that combine the updates to one position. Stock's ScatterNd keeps only the last of them."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto

from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad.passes.lower.scatter import loop_body, scatter_in_rounds
from tf2onnx_ctpad.targets import Feature
from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.ops.op import Op

# Each op maps to how two values are combined, and to the first opset at which ONNX's scatter can do that itself.
COMBINATIONS = {
    **dict.fromkeys(("ScatterNd", "TensorScatterAdd", "TensorScatterSub"), ("Add", 16)),
    "TensorScatterMax": ("Max", 18),
    "TensorScatterMin": ("Min", 18),
}
_COMBINED_AS_FLOAT = (TensorProto.FLOAT16, TensorProto.BOOL)
_MOST_ROUNDS = 62  # The reach is an int64.


def scatter(op: Op) -> None:
    """Scatter(data, indices, updates) becomes a scatter of rows into data as [places, rest], with flat indices."""
    build = op.build
    first = int(op.type != "ScatterNd")
    indices_shape, constant = op.shape(first) or (), op.constant(first)
    depth = indices_shape[-1] if len(indices_shape) > 1 else None
    rank = op.graph.get_rank(op.node.output[0])
    is_unique = (
        depth and constant is not None and len(np.unique(constant.reshape(-1, depth), axis=0)) * depth == constant.size
    )
    if build.opset < 11 or op.result_dtype == TensorProto.STRING or (is_unique and not first):
        op.leave_to_stock()
        return
    if not depth or rank is None:
        op.refuse(
            "needs to know its result's rank and its indices' last size. Declare the shapes of the model's inputs"
        )
    shape = build.op("Shape", op.inputs[0]) if first else op.cast(2, TensorProto.INT64)
    dtype = TensorProto.FLOAT if op.result_dtype in _COMBINED_AS_FLOAT else op.result_dtype
    data = op.cast(0, dtype) if first else build.op("Expand", build.number(0, dtype), shape)
    rest = (
        build.reduce("ReduceProd", build.slice(shape, [depth], [rank], [0]), [0])
        if rank > depth
        else build.integers([1])
    )
    as_rows = build.op("Concat", build.integers([-1]), rest, axis=0)
    places = _places(build, build.reshape(op.cast(first, TensorProto.INT64), [-1, depth]), shape, depth)
    data, updates = (build.op("Reshape", name, as_rows) for name in (data, op.cast(first + 1, dtype)))
    if op.type == "TensorScatterSub":
        updates = build.op("Neg", updates)
    combination, first_opset = COMBINATIONS[op.type]
    targets = build.op("Expand", build.unsqueeze(places, [1]), build.op("Shape", updates))
    is_exact_on_cuda = dtype != TensorProto.INT64 or combination == "Add"
    if state.current().target.has(Feature.TENSORRT):  # It has no reductions, and sorts 3,840 elements at most.
        columns = build.count_to(build.reshape(rest, []))  # Its compiler fails on rows of one element, so all is flat.
        targets = build.op("Add", build.op("Mul", build.unsqueeze(places, [1]), rest), columns)
        data, targets, updates = (build.reshape(name, [-1]) for name in (data, targets, updates))
        result = scatter_in_rounds(build, combination, (data, targets, updates), 0, 1, dtype)
    elif build.opset >= first_opset and is_exact_on_cuda:  # On the CPU, ScatterND's threads can lose an update.
        result = op.main("ScatterElements", data, targets, updates, axis=0, reduction=combination.lower())
    else:
        result = _by_sorting(op, combination, dtype, data, places, updates)
    result = build.op("Reshape", result, shape)
    op.finish(result if dtype == op.result_dtype else build.cast(result, op.result_dtype))


def _places(build: Builder, indices: str, shape: str, depth: int) -> str:
    columns = [build.op("Gather", indices, build.number(axis, TensorProto.INT64), axis=1) for axis in range(depth)]
    places = columns[0]
    for axis in range(1, depth):
        places = build.op("Add", build.op("Mul", places, build.slice(shape, [axis], [axis + 1], [0])), columns[axis])
    return places


def _by_sorting(op: Op, combination: str, dtype: int, data: str, places: str, updates: str) -> str:
    """Sort the updates by place, and combine each run of them in a Loop that doubles its reach in every round.

    The last update of a run then holds the result. The others are written to a spare row, which is dropped.
    """
    build = op.build
    count = build.op("Shape", places)
    places = build.op("TopK", places, count, axis=0)
    build.nodes[-1].output.append(order := build.name("order"))
    carried = build.op("Gather", updates, order), places, build.number(1, TensorProto.INT64)
    limits = build.number(_MOST_ROUNDS, TensorProto.INT64), build.constant(np.array(True))
    totals = op.main("Loop", *limits, *carried, body=_round(op, combination, dtype))
    build.nodes[-1].output.extend(build.name(role) for role in ("places", "reach"))

    following = build.slice(build.op("Concat", places, build.integers([-1]), axis=0), [1], [TO_THE_END], [0])
    targets = build.op("Where", build.op("Equal", places, following), build.size(data, 0), places)
    combined = build.op(combination, build.op("Gather", data, places), totals)
    with_spare = build.op("Concat", data, build.slice(data, [0], [1], [0]), axis=0)
    return build.slice(build.op("ScatterND", with_spare, build.unsqueeze(targets, [1]), combined), [0], [-1], [0])


def _round(op: Op, combination: str, dtype: int) -> GraphProto:
    """Return the Loop body, in which each update absorbs the one `reach` before it if both have the same place."""
    build = op.build.inside("round")
    number, goes_on, updates, places, reach = map(build.name, ("number", "condition", "updates", "places", "reach"))
    earlier = build.op("Sub", build.count_to(build.op("Size", places)), reach)
    exists = build.op("Greater", earlier, build.number(-1, TensorProto.INT64))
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
    types = [(TensorProto.BOOL, 0), (dtype, 2), (TensorProto.INT64, 1), (TensorProto.INT64, 0)]
    return loop_body(build, number, (goes_on, updates, places, reach), results, types)
