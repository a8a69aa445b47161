"""Matrices with a given main diagonal, of which `tf.eye` is made. Stock's rewriter makes every such matrix square."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad_handlers.ops.op import Op
from tf2onnx_ctpad_handlers.ops.select import where


def _has_constants(op: Op, first: int, *values: int) -> bool:
    """Return whether the inputs from `first` on equal `values`. The first version of each op omits these defaults."""
    given = [op.constant(index) for index in range(first, len(op.inputs))]
    return all(item is not None and np.all(item == value) for item, value in zip(given, values, strict=False))


def matrix_diagonal(op: Op) -> None:
    rank = len(op.shape() or ())
    if op.build.opset < 9 or not rank or not _has_constants(op, 1, 0, -1, -1, 0):
        op.leave_to_stock()
        return
    build = op.build
    positions = build.count_to(build.size(op.inputs[0], rank - 1))
    is_on = op.main("Equal", build.unsqueeze(positions, [1]), positions)
    op.finish(where(op, is_on, build.unsqueeze(op.inputs[0], [rank]), build.number(0, op.dtype())))


def set_diagonal(op: Op) -> None:
    rank = len(op.shape() or ())
    if op.build.opset < 9 or not rank or not _has_constants(op, 2, 0):
        op.leave_to_stock()
        return
    build = op.build
    matrix, diagonal = op.inputs[:2]
    rows, columns = (build.count_to(build.size(matrix, axis)) for axis in (rank - 2, rank - 1))
    has_one = build.op("Less", rows, build.size(diagonal, rank - 2))  # A tall matrix has rows below its diagonal.
    by_row = build.op("Gather", diagonal, build.op("Mul", rows, build.cast(has_one, TensorProto.INT64)), axis=rank - 2)
    is_on = op.main("Equal", build.unsqueeze(rows, [1]), columns)
    op.finish(where(op, is_on, build.unsqueeze(by_row, [rank - 1]), matrix))


def band_part(op: Op) -> None:
    """Keep a band of each matrix, as a causal mask does. Stock divides by a size there, and so copies it to the GPU."""
    build, lower, upper = op.build, op.constant(1), op.constant(2)
    if lower is None or upper is None or build.opset < 11:
        op.leave_to_stock()
        return
    value = op.inputs[0]
    rows, columns = (build.count_to(build.size(value, axis)) for axis in (-2, -1))
    rows = build.unsqueeze(rows, [1])
    for width, nearer, farther in ((int(lower), columns, rows), (int(upper), rows, columns)):
        if width >= 0:
            is_kept = build.op("Greater", build.op("Add", nearer, build.number(width + 1, TensorProto.INT64)), farther)
            is_mask = op.dtype() == TensorProto.BOOL
            value = (
                build.op("And", is_kept, value) if is_mask else where(op, is_kept, value, build.number(0, op.dtype()))
            )
    op.finish(value)
