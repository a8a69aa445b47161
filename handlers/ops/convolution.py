"""Forward convolutions, their bias, and the extraction of patches, which is one too."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from tf2onnx_ctpad.conv_transpose.geometry import Axis
from tf2onnx_ctpad_handlers.ops.op import Op
from tf2onnx_ctpad_handlers.ops.sliding import slide


def convolution(op: Op) -> None:
    rank = 5 if op.type == "Conv3D" else 4
    shape = op.shape() or (None,) * rank
    filters = op.shape(1)
    if filters is None or len(filters) != rank or None in filters or len(shape) != rank:
        op.leave_to_stock()
        return
    *kernel, per_group, _ = (size or 0 for size in filters)
    channels = shape[-1 if op.has_channels_last else 1]
    is_depthwise = op.type == "DepthwiseConv2dNative"
    if is_depthwise:  # TFLite's filter has the multiplied channels where TensorFlow's has the input's.
        groups = channels or per_group // op.attribute("depth_multiplier", 1)
    else:
        groups = (channels or per_group) // per_group
    strides, dilations = (op.spatial(op.attribute(name) or [1] * rank) for name in ("strides", "dilations"))
    inputs = [op.to_onnx_layout(op.inputs[0], rank), weights_for_onnx(op, is_depthwise), *op.inputs[2:]]
    add_node = partial(op.main, "Conv", *inputs, group=groups, kernel_shape=kernel, dilations=dilations)
    op.finish(op.to_own_layout(slide(op, list(map(Axis, kernel, strides, dilations)), add_node), rank))


def weights_for_onnx(op: Op, is_depthwise: bool) -> str:
    """Return the second input, transposed from TensorFlow's [kernel..., a, b] to [b, a, kernel...]."""
    *kernel, _, _ = op.graph.get_shape(op.inputs[1])
    rank = len(kernel)
    perm = [rank + 1, rank, *range(rank)]
    if is_depthwise:  # The filter is [kernel..., channels, multiplier], and each channel is a group.
        return op.build.transpose(op.build.reshape(op.inputs[1], [*kernel, 1, -1]), perm)
    return _transposed(op, op.inputs[1], perm)


def _transposed(op: Op, tensor: str, perm: list[int]) -> str:
    """Transpose(Dequantize(w)) becomes Dequantize(Transpose(w)), the only form that runtimes see as quantized."""
    graph = op.graph
    producer = graph.get_node_by_output(tensor)
    if producer.type == "Identity":
        return _transposed(op, producer.input[0], perm)
    if producer.type not in ("QuantizeLinear", "DequantizeLinear"):
        return op.build.transpose(tensor, perm)
    per_axis = graph.opset >= 13 and graph.get_shape(producer.input[1]) not in ([], [1])
    axis = perm.index(producer.get_attr_value("axis", 1) % len(perm)) if per_axis else None
    return op.build.op(producer.type, _transposed(op, producer.input[0], perm), *producer.input[1:], axis=axis)


def bias_add(op: Op) -> None:
    data, bias = op.inputs
    if not op.has_channels_last:
        shape = op.shape()
        if shape is None:
            op.refuse("has channels first and an input of unknown rank. Declare the shapes of the model's inputs")
        bias = op.build.unsqueeze(bias, range(1, len(shape) - 1))
    op.finish(op.main("Add", data, bias))


def extract_patches(op: Op) -> None:
    """ExtractImagePatches(x) becomes a depthwise Conv with an output for each tap, in TensorFlow's channel order."""
    channels = (op.shape() or (None,))[-1]
    build = op.build
    kernel, strides, rates = (op.spatial(op.attribute(name)) for name in ("ksizes", "strides", "rates"))
    dtype = op.dtype() if op.dtype() == TensorProto.FLOAT16 else TensorProto.FLOAT
    if op.dtype() not in (dtype, TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16):
        op.refuse("would lose digits of its input's type. Cast the input to float32")
    taps = math.prod(kernel)
    picks = np.eye(taps, dtype=helper.tensor_dtype_to_np_dtype(dtype)).reshape(-1, 1, *kernel)
    axes = list(map(Axis, kernel, strides, rates))
    image = op.to_onnx_layout(op.cast(0, dtype), 4)

    def convolved(data: str, groups: int) -> str:
        weights = build.constant(np.tile(picks, (groups, 1, 1, 1)), "weights")
        return slide(
            op, axes, partial(op.main, "Conv", data, weights, group=groups, kernel_shape=kernel, dilations=rates)
        )

    if channels is None:  # Each channel is then convolved as an image of its own.
        planes = convolved(build.reshape(image, [-1, 1, 0, 0]), 1)
        leading = build.slice(build.op("Shape", image), [0], [2], [0])
        shape = build.op("Concat", leading, build.slice(build.op("Shape", planes), [1], [4], [0]), axis=0)
        value = build.reshape(build.transpose(build.op("Reshape", planes, shape), [0, 3, 4, 2, 1]), [0, 0, 0, -1])
    else:
        order = build.integers(np.arange(channels * taps).reshape(-1, taps).T.ravel())
        value = op.to_own_layout(build.op("Gather", convolved(image, channels), order, axis=1), 4)
    op.finish(build.cast(value, op.dtype()))
