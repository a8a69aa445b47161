"""The normalisations that the pattern has found."""

from __future__ import annotations

import math

import numpy as np

from tf2onnx_ctpad.graph.nodes import channels_first, channels_last
from tf2onnx_ctpad_handlers.ops.op import Op


def normalise(op: Op) -> None:
    op.finish(_by_groups(op) if op.attribute("groups") else _by_layer(op))


def _by_layer(op: Op) -> str:
    """An inner axis, such as the channels when they come first, goes to the end for this."""
    first, last, rank = (op.attribute(name) for name in ("axis", "last_axis", "rank"))
    perm = [*range(first), *range(last + 1, rank), *range(first, last + 1)]
    value = _over_last_axes(op, op.build.transpose(op.inputs[0], perm), list(range(first - last - 1, 0)))
    return op.build.transpose(value, np.argsort(perm).tolist())


def _over_last_axes(op: Op, x: str, axes: list[int]) -> str:
    """The mean is taken off first. onnxruntime up to 1.26 gets the variance from the mean of the squares on the CPU,
    which is 2% off at a mean of 100 deviations, and NaN at 1,000."""
    build = op.build
    _, scale, shift = op.inputs
    epsilon = op.attribute("epsilon")
    count = np.size(np.asarray(op.constant(1)))
    if len(axes) == 1:  # several times as fast as ReduceMean, and any shift near the mean will do
        mean = build.op("MatMul", x, build.constant(np.full((count, 1), 1 / count, np.float32)))
    else:
        mean = build.reduce("ReduceMean", x, axes)
    x = build.op("Sub", x, mean)
    if build.opset >= 17:
        return op.main("LayerNormalization", x, scale, shift, axis=axes[0], epsilon=epsilon)
    deviations = build.op("Sub", x, build.reduce("ReduceMean", x, axes))  # exactly the nodes that onnxruntime fuses
    variance = build.reduce("ReduceMean", build.op("Pow", deviations, build.number(2)), axes)
    value = build.op("Div", deviations, build.op("Sqrt", build.op("Add", variance, build.number(epsilon))))
    return op.main("Add", build.op("Mul", value, scale), shift)


def _by_groups(op: Op) -> str:
    build = op.build
    rank, groups, epsilon = (op.attribute(name) for name in ("rank", "groups", "epsilon"))
    is_last = op.attribute("axis") == rank - 1
    value = build.transpose(op.inputs[0], channels_first(rank)) if is_last else op.inputs[0]
    scale, shift = (np.asarray(op.constant(index)) for index in (1, 2))
    if groups == len(scale):
        value = op.main("InstanceNormalization", value, *op.inputs[1:], epsilon=epsilon)
    else:  # ONNX's GroupNormalization needs opset 21, and has no CUDA kernel
        plain = [build.constant(np.full(groups, number, np.float32)) for number in (1, 0)]
        length = math.prod(size or 0 for size in (op.shape() or (None, None))[1:]) // groups or -1
        grouped = op.main("InstanceNormalization", build.reshape(value, [0, groups, length]), *plain, epsilon=epsilon)
        value = build.op("Reshape", grouped, build.op("Shape", value))
        if (scale != 1).any() or shift.any():
            value = build.scale_and_shift(value, scale, shift)
    return build.transpose(value, channels_last(rank)) if is_last else value
