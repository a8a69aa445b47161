"""Scatters that combine what lands on one place. Stock's ScatterNd keeps only the last of those values."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto, helper
from tf2onnx import utils

from tf2onnx_ctpad.graph.build import TO_THE_END, Builder
from tf2onnx_ctpad_handlers.ops.op import Op

# For each op: how two values are combined, and the first opset at which ONNX's scatter can do that itself.
COMBINATIONS = {
    **dict.fromkeys(("ScatterNd", "TensorScatterAdd", "TensorScatterSub"), ("Add", 16)),
    "TensorScatterMax": ("Max", 18),
    "TensorScatterMin": ("Min", 18),
}


def scatter(op: Op) -> None:
    """The data becomes [places, rest], the indices a vector of places, and the updates one row for each index."""
    build = op.build
    first = int(op.type != "ScatterNd")
    indices_shape, constant = op.shape(first) or (), op.constant(first)
    depth = indices_shape[-1] if len(indices_shape) > 1 else None
    rank = op.graph.get_rank(op.node.output[0])
    is_unique = (
        depth and constant is not None and len(np.unique(constant.reshape(-1, depth), axis=0)) * depth == constant.size
    )
    if build.opset < 11 or op.result_dtype in (TensorProto.BOOL, TensorProto.STRING) or (is_unique and not first):
        op.leave_to_stock()
        return
    if not depth or rank is None:
        op.refuse(
            "needs to know its result's rank and its indices' last size. Declare the shapes of the model's inputs"
        )
    shape = build.op("Shape", op.inputs[0]) if first else op.cast(2, TensorProto.INT64)
    data = op.inputs[0] if first else build.op("Expand", build.number(0, op.result_dtype), shape)
    rest = (
        build.reduce("ReduceProd", build.slice(shape, [depth], [rank], [0]), [0])
        if rank > depth
        else build.integers([1])
    )
    as_rows = build.op("Concat", build.integers([-1]), rest, axis=0)
    places = _places(build, build.reshape(op.cast(first, TensorProto.INT64), [-1, depth]), shape, depth)
    data, updates = (build.op("Reshape", name, as_rows) for name in (data, op.inputs[first + 1]))
    if op.type == "TensorScatterSub":
        updates = build.op("Neg", updates)
    combination, first_opset = COMBINATIONS[op.type]
    if build.opset >= first_opset:  # On the CPU, the threads of ScatterND can lose an update to a repeated place.
        targets = build.op("Expand", build.unsqueeze(places, [1]), build.op("Shape", updates))
        result = op.main("ScatterElements", data, targets, updates, axis=0, reduction=combination.lower())
    else:
        result = _in_rounds(op, combination, data, places, updates)
    op.finish(build.op("Reshape", result, shape))


def _places(build: Builder, indices: str, shape: str, depth: int) -> str:
    columns = [build.op("Gather", indices, build.number(axis, TensorProto.INT64), axis=1) for axis in range(depth)]
    places = columns[0]
    for axis in range(1, depth):
        places = build.op("Add", build.op("Mul", places, build.slice(shape, [axis], [axis + 1], [0])), columns[axis])
    return places


def _in_rounds(op: Op, combination: str, data: str, places: str, updates: str) -> str:
    """Each round of a Loop applies one update for each place, so unique indices take a single round."""
    build = op.build
    has_updates = build.op("Greater", build.op("Size", places), build.number(0, TensorProto.INT64))
    most = build.number(TO_THE_END, TensorProto.INT64)
    result = op.main("Loop", most, has_updates, data, places, updates, body=_round(op, combination))
    build.nodes[-1].output.extend(build.name(role) for role in ("no_places", "no_updates"))
    return result


def _round(op: Op, combination: str) -> GraphProto:
    build = Builder(op.build.opset, utils.make_name, f"{op.node.name}/round")
    number, goes_on, data, places, updates = map(build.name, ("number", "condition", "data", "places", "updates"))
    own = build.count_to(build.op("Size", places))
    nobody = build.op("Expand", build.integers([-1]), build.unsqueeze(build.size(data, 0), [0]))
    is_winner = build.op("Equal", build.op("Gather", build.op("ScatterElements", nobody, places, own), places), own)
    is_left = build.op("Not", is_winner)
    won, values = (build.op("Compress", name, is_winner, axis=0) for name in (places, updates))
    combined = build.op(combination, build.op("Gather", data, won), values)
    result = build.op("ScatterND", data, build.unsqueeze(won, [1]), combined)
    left, left_values = (build.op("Compress", name, is_left, axis=0) for name in (places, updates))
    has_more = build.op("Greater", build.op("Size", left), build.number(0, TensorProto.INT64))
    types = [(TensorProto.BOOL, 0), (op.result_dtype, 2), (TensorProto.INT64, 1), (op.result_dtype, 2)]
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, dtype, [None] * rank)
            for name, (dtype, rank) in zip(names, types, strict=True)
        ]
        for names in ((goes_on, data, places, updates), (has_more, result, left, left_values))
    )
    counter = helper.make_tensor_value_info(number, TensorProto.INT64, [])
    return helper.make_graph(build.nodes, build.name("body"), [counter, *inputs], outputs)
