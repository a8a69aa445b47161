"""SplitV with a size of -1, which stands for the rest of the axis. Stock needs that axis and the sizes to be fixed."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.ir.build import TO_THE_END
from tf2onnx_ctpad_handlers.ops.op import Op


def split(op: Op) -> None:
    sizes, axis, shape = op.constant(1), op.constant(2), op.shape()
    if axis is not None and sizes is None and op.build.opset >= 13:
        _by_run_time_sizes(op, int(axis))
    elif axis is not None and sizes is not None and -1 in sizes and not (shape and shape[int(axis)]):
        _around_the_rest(op, sizes.tolist(), int(axis) % len(shape) if shape else int(axis))
    else:
        op.leave_to_stock()


def _around_the_rest(op: Op, sizes: list[int], axis: int) -> None:
    """SplitV(x, [a, -1, b]) becomes x[:a], x[a:-b] and x[-b:]."""
    rest = sizes.index(-1)
    bounds = [
        sum(sizes[:index]) if index <= rest else -sum(sizes[index:]) or TO_THE_END for index in range(len(sizes) + 1)
    ]
    op.finish(
        *(op.build.slice(op.inputs[0], [bounds[index]], [bounds[index + 1]], [axis]) for index in range(len(sizes)))
    )


def _by_run_time_sizes(op: Op, axis: int) -> None:
    build = op.build
    sizes = op.cast(1, TensorProto.INT64)
    missing = build.op("Sub", build.size(op.inputs[0], axis), build.reduce("ReduceSum", sizes, [0]))
    is_rest = build.as_int64(build.op("Less", sizes, build.integers([0])))
    op.main("Split", op.inputs[0], build.op("Add", sizes, build.op("Mul", is_rest, missing)), axis=axis)
    build.nodes[-1].output.extend(build.name("part") for _ in op.node.output[1:])
    op.finish(*build.nodes[-1].output)
