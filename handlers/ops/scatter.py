"""Scatters that combine the updates to one position. Stock's ScatterNd keeps only the last of them."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op

COMBINATIONS = {
    **dict.fromkeys(("ScatterNd", "TensorScatterAdd", "TensorScatterSub"), "add"),
    "TensorScatterMax": "max",
    "TensorScatterMin": "min",
}
# This becomes a ScatterND once tf2onnx is done, which would drop an attribute that the model's opset lacks.
SCATTER_OF_ROWS = "ScatterNDWithReduction"
_COMBINED_AS_FLOAT = (TensorProto.FLOAT16, TensorProto.BOOL)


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
        build.reshape(build.reduce("ReduceProd", build.slice(shape, [depth], [rank], [0]), [0]), [1])
        if rank > depth
        else build.integers([1])
    )
    as_rows = build.op("Concat", build.integers([-1]), rest, axis=0)
    places = _places(build, build.reshape(op.cast(first, TensorProto.INT64), [-1, depth]), shape, depth)
    data, updates = (build.op("Reshape", name, as_rows) for name in (data, op.cast(first + 1, dtype)))
    if op.type == "TensorScatterSub":
        updates = build.op("Neg", updates)
    result = op.main(SCATTER_OF_ROWS, data, build.reshape(places, [-1, 1]), updates, reduction=COMBINATIONS[op.type])
    result = build.op("Reshape", result, shape)
    op.finish(result if dtype == op.result_dtype else build.cast(result, op.result_dtype))


def _places(build: Builder, indices: str, shape: str, depth: int) -> str:
    columns = [build.op("Gather", indices, build.number(axis, TensorProto.INT64), axis=1) for axis in range(depth)]
    places = columns[0]
    for axis in range(1, depth):
        places = build.op("Add", build.op("Mul", places, build.slice(shape, [axis], [axis + 1], [0])), columns[axis])
    return places
