"""Max and average pooling."""

from __future__ import annotations

from functools import partial

from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose.geometry import Axis
from tf2onnx_ctpad_handlers.ops.op import Op
from tf2onnx_ctpad_handlers.ops.sliding import slide


def pooling(op: Op) -> None:
    kernel, strides = op.attribute("ksize"), op.attribute("strides")
    if len(op.inputs) == 3:
        kernel, strides = op.constant(1), op.constant(2)
        if kernel is None or strides is None:
            op.refuse("needs a constant window and constant strides")
    rank = len(kernel)
    for values in (kernel, strides):
        if (values[0], values[-1 if op.has_channels_last else 1]) != (1, 1):
            op.refuse("pools over the batch or the channels, which ONNX does not. Use a reshape and a reduction")
    kernel, strides = ([int(size) for size in op.spatial(values)] for values in (kernel, strides))
    is_float = op.dtype() in (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
    data = op.to_onnx_layout(op.cast(0, op.dtype() if is_float else TensorProto.FLOAT), rank)
    add_node = partial(op.main, "AveragePool" if "Avg" in op.type else "MaxPool", data, kernel_shape=kernel)
    value = op.to_own_layout(slide(op, list(map(Axis, kernel, strides)), add_node), rank)
    op.finish(value if is_float else op.build.cast(value, op.dtype()))
