"""Ops that ONNX lacks, and that take one step for each power of two in a length: prefix products and binary search."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto, helper

from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad_handlers.ops.op import Op

INT64 = TensorProto.INT64
_POWERS = [1 << exponent for exponent in range(40)]
Step = Callable[[Builder, str, str], str]  # It gets the value so far, and the power as an int64 vector of length 1.


def _for_each_power(build: Builder, limit: int | str, start: tuple[str, int], step: Step) -> str:
    """Apply `step` for each power of two up to `limit`, to a value of the given type. Only a computed limit loops."""
    value, dtype = start
    if isinstance(limit, int):
        for power in _POWERS[: max(limit, 0).bit_length()]:
            value = step(build, value, build.integers([power]))
        return value
    powers = build.integers(_POWERS)
    fitting = build.as_int64(build.op("Not", build.op("Less", limit, powers)))
    count = build.reduce("ReduceSum", fitting, [0], keepdims=False)
    body = build.inside("step")
    index, goes_on, carried = map(body.name, ("index", "goes_on", "value"))
    following = step(body, carried, body.unsqueeze(body.op("Gather", powers, index), [0]))
    typed = helper.make_tensor_value_info
    inputs = [typed(index, INT64, []), typed(goes_on, TensorProto.BOOL, []), typed(carried, dtype, None)]
    outputs = [typed(body.op("Identity", goes_on), TensorProto.BOOL, []), typed(following, dtype, None)]
    graph = helper.make_graph(body.nodes, body.name("body"), inputs, outputs)
    return build.op("Loop", count, build.number(True, TensorProto.BOOL), value, body=graph)


def _running_product(
    op: Op, start: tuple[str, int], shape: Sequence[int | None], axis: int, exclusive: bool, reverse: bool
) -> str:
    """Multiply the value by itself, shifted by 1, 2, 4 and so on. Logarithms would lose digits, zeros and signs."""
    value, dtype = start
    side = [int(index == axis + len(shape) * reverse) for index in range(2 * len(shape))]

    def shifted(build: Builder, value: str, distance: str) -> str:
        padded = build.op("Pad", value, build.op("Mul", build.integers(side), distance), build.number(1, dtype))
        ends = (distance, build.integers([TO_THE_END])) if reverse else (build.integers([0]), build.op("Neg", distance))
        return build.op("Slice", padded, *ends, build.integers([axis]))

    def step(build: Builder, value: str, distance: str) -> str:
        return build.op("Mul", value, shifted(build, value, distance))

    build, length = op.build, shape[axis]
    farthest = build.op("Sub", build.size(value, axis), build.number(1, INT64)) if length is None else length - 1
    if exclusive:
        value = shifted(build, value, build.integers([1]))
    return _for_each_power(build, farthest, (value, dtype), step)


def cumulative_product(op: Op) -> None:
    shape, axis = op.shape(), op.constant(1)
    if op.build.opset < 11:  # Stock's form is not valid there.
        op.refuse("needs opset 11 or later")
    if not shape or axis is None:
        op.leave_to_stock()
        return
    flags = (bool(op.attribute(name)) for name in ("exclusive", "reverse"))
    op.finish(_running_product(op, (op.inputs[0], op.dtype()), shape, int(axis) % len(shape), *flags))


def unravel_index(op: Op) -> None:
    build, shape = op.build, op.shape()
    if shape is None or build.opset < 11:
        op.refuse("needs opset 11 or later, and indices of a known rank")
    sizes = op.cast(1, INT64)
    strides = _running_product(op, (sizes, INT64), op.shape(1) or [None], 0, exclusive=True, reverse=True)
    sizes, strides = (build.unsqueeze(value, [1] * len(shape)) for value in (sizes, strides))
    steps = build.op("Div", op.cast(0, INT64), strides)
    op.finish(build.cast(build.op("Sub", steps, build.op("Mul", build.op("Div", steps, sizes), sizes)), op.dtype()))


def _search(op: Op, edges: str, count: int | None, values: str, gather: str, axis: int) -> None:
    """Finish with the number of sorted `edges` before each value. Comparing all pairs would take quadratic memory."""
    build = op.build
    if build.opset < 12:
        op.refuse("needs opset 12 or later")
    limit = build.size(edges, axis) if count is None else count
    end = build.number(limit, INT64) if isinstance(limit, int) else limit
    one, two, base = (build.number(value, INT64) for value in (1, 2, 1 << 31))
    last = build.op("Sub", end, one)

    def step(build: Builder, both: str, _: str) -> str:
        """Halve the range as TensorFlow does, so that unsorted edges agree too. `both` is low * base + high."""
        low = build.op("Div", both, base)
        high = build.op("Sub", both, build.op("Mul", low, base))
        middle = build.op("Div", build.op("Add", low, high), two)
        edge = build.op(gather, edges, build.op("Min", middle, last), axis=axis)
        upper = build.op("Add", build.op("Mul", build.op("Min", build.op("Add", middle, one), high), base), high)
        lower = build.op("Add", build.op("Sub", both, high), middle)
        if op.type == "LowerBound":
            return build.op("Where", build.op("Less", edge, values), upper, lower)
        return build.op("Where", build.op("Less", values, edge), lower, upper)  # A NaN goes to the end.

    both = _for_each_power(build, limit, (build.op("Expand", end, build.op("Shape", values)), INT64), step)
    op.finish(build.cast(build.op("Div", both, base), op.result_dtype))


def search_sorted(op: Op) -> None:
    has_kernel = op.dtype() in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, INT64)
    edges, values = (op.cast(index, op.dtype() if has_kernel else TensorProto.DOUBLE) for index in range(2))
    _search(op, edges, (op.shape() or [None])[-1], values, "GatherElements", 1)


def bucketize(op: Op) -> None:
    """TensorFlow compares integers with its boundaries as float32."""
    boundaries = op.attribute("boundaries") or []
    dtype = TensorProto.DOUBLE if op.dtype() == TensorProto.DOUBLE else TensorProto.FLOAT
    edges = op.build.constant(np.array(boundaries, helper.tensor_dtype_to_np_dtype(dtype)))
    _search(op, edges, len(boundaries), op.cast(0, dtype), "Gather", 0)
