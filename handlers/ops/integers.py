"""Ops on integers that stock gets wrong for negative values."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad_handlers.ops.op import Op
from tf2onnx_ctpad_handlers.ops.select import where

_SIGNED = (TensorProto.INT32, TensorProto.INT64)


def _remainder(op: Op) -> str:
    """Return the remainder that has the divisor's sign."""
    build = op.build
    dividend, divisor = op.inputs
    if build.opset >= 10:
        return build.op("Mod", dividend, divisor)

    def truncated(value: str) -> str:
        return build.op("Sub", value, build.op("Mul", build.op("Div", value, divisor), divisor))

    return truncated(build.op("Add", truncated(dividend), divisor))


def floor_mod(op: Op) -> None:
    if op.dtype() not in _SIGNED:
        op.leave_to_stock()
        return
    op.finish(_remainder(op))


def floor_divide(op: Op) -> None:
    if op.dtype() not in _SIGNED:
        op.leave_to_stock()
        return
    build = op.build
    dividend, divisor = op.inputs
    constant = op.constant(1)
    if constant is not None and ((constant > 0) & (constant & (constant - 1) == 0)).all():
        # The lowest integer is a multiple of each power of two, so rounding down to one cannot overflow.
        op.finish(op.main("Div", build.op("Sub", dividend, _remainder(op)), divisor))
        return
    truncated = build.op("Div", dividend, divisor)
    # The two remainders differ by the divisor where truncation rounded up, and are equal elsewhere.
    gap = build.op("Sub", _remainder(op), build.op("Sub", dividend, build.op("Mul", truncated, divisor)))
    op.finish(op.main("Sub", truncated, build.op("Div", gap, divisor)))


def one_hot(op: Op) -> None:
    """OneHot(i) becomes Equal(i, classes). ONNX's OneHot wraps a negative index, and lacks a CUDA kernel here."""
    build = op.build
    shape = op.shape()
    axis = op.attribute("axis", -1)
    if shape is None or build.opset < 9:
        op.leave_to_stock()
        return
    axis %= len(shape) + 1
    depth, on, off = (op.constant(index) for index in (1, 2, 3))
    classes = build.count_to(op.cast(1, TensorProto.INT64)) if depth is None else build.integers(range(int(depth)))
    classes = build.unsqueeze(classes, range(1, len(shape) + 1 - axis))
    is_hot = op.main("Equal", build.unsqueeze(op.cast(0, TensorProto.INT64), [axis]), classes)
    is_plain = np.array_equal(np.asarray(on), 1) and np.array_equal(np.asarray(off), 0)
    op.finish(build.cast(is_hot, op.result_dtype) if is_plain else where(op, is_hot, *op.inputs[2:]))


# Each has ONNX's op, and the first opset at which that takes integers.
COMPARISONS = {
    "Less": ("Less", 9),
    "Greater": ("Greater", 9),
    "LessEqual": ("LessOrEqual", 12),
    "GreaterEqual": ("GreaterOrEqual", 12),
    "Maximum": ("Max", 12),
    "Minimum": ("Min", 12),
}


def compare(op: Op) -> None:
    """Compare integers as they are. Stock casts them to float32, which loses digits above 16 million."""
    op_type, first_opset = COMPARISONS[op.type]
    if op.dtype() in (TensorProto.INT32, TensorProto.INT64) and op.build.opset >= first_opset:
        # A loop's condition may read its counter and its limit, whose type stock changes afterwards.
        counters = op.graph.input_names[:2] if op.graph._is_subgraph else ()
        may_change = op.result_dtype == TensorProto.BOOL and not set(op.inputs).isdisjoint(counters)
        op.finish(op.main(op_type, *(map(op.build.as_int64, op.inputs) if may_change else op.inputs)))
    else:
        op.leave_to_stock()
