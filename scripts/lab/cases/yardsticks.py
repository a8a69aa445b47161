"""The decoders written directly in ONNX, in the fewest standard ops. Their weights differ, so only time them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from lab.cases.decoders import DECODERS
from tf2onnx_ctpad.ir.build import Builder, UniqueNames
from tf2onnx_ctpad.ir.nodes import attribute, channels_first, channels_last, is_op

OPSET = 17


class Value(NamedTuple):
    name: str
    channels: int


class OnnxBlocks:
    def __init__(self, rank: int) -> None:
        self.build = Builder(OPSET, UniqueNames(set()).fresh, "yardstick")
        self._rank = rank
        self._random = np.random.default_rng(0)

    def _weights(self, *shape: int) -> str:
        spread = 1 / math.sqrt(math.prod(shape[1:]))
        return self.build.constant(self._random.normal(0, spread, shape).astype(np.float32))

    def _same(self, op_type: str, x: Value, *further: str, **attributes: Any) -> Value:
        return Value(self.build.op(op_type, x.name, *further, **attributes), x.channels)

    def _sliding(self, op_type: str, x: Value, filters: list[int], channels: int, pad: int, **each: int) -> Value:
        operands = self._weights(*filters, *filters[-1:] * (self._rank - 1)), self._weights(channels)
        lists: dict[str, Any] = {name: [value] * self._rank for name, value in each.items()}
        group = x.channels // filters[1] if op_type == "Conv" else 1
        return Value(
            self.build.op(op_type, x.name, *operands, pads=[pad] * 2 * self._rank, group=group, **lists), channels
        )

    def conv(
        self, x: Value, channels: int, size: int, stride: int = 1, dilation: int = 1, reflect: bool = False
    ) -> Value:
        pad = size // 2 * dilation
        if reflect:
            x = self._same("Pad", x, self.build.integers([0, 0, *[pad] * self._rank] * 2), mode="reflect")
        filters = [channels, x.channels, size]
        return self._sliding("Conv", x, filters, channels, 0 if reflect else pad, strides=stride, dilations=dilation)

    def up(self, x: Value, channels: int, size: int, stride: int) -> Value:
        """With no crop, and so one pixel off where TensorFlow's pads are asymmetric."""
        pad, extra = divmod(size - stride, 2)
        filters = [x.channels, channels, size]
        return self._sliding("ConvTranspose", x, filters, channels, pad + extra, strides=stride, output_padding=extra)

    def depthwise(self, x: Value, size: int) -> Value:
        return self._sliding("Conv", x, [x.channels, 1, size], x.channels, size // 2)

    def mlp(self, x: Value) -> Value:
        op, number, channels = self.build.op, self.build.number, x.channels

        def dense(value: str, rows: int, columns: int) -> str:
            return op("Add", op("MatMul", value, self._weights(rows, columns)), self._weights(columns))

        last = self.build.transpose(x.name, channels_last(self._rank + 2))
        wide = dense(
            op("LayerNormalization", last, self._weights(channels), self._weights(channels)), channels, 4 * channels
        )
        cubic = op("Add", wide, op("Mul", op("Pow", wide, number(3)), number(0.044715)))
        gate = op("Add", op("Tanh", op("Mul", cubic, number(math.sqrt(2 / math.pi)))), number(1))
        narrow = dense(op("Mul", op("Mul", wide, number(0.5)), gate), 4 * channels, channels)
        return Value(self.build.transpose(narrow, channels_first(self._rank + 2)), channels)

    def instance_norm(self, x: Value) -> Value:
        return self._same("InstanceNormalization", x, self._weights(x.channels), self._weights(x.channels))

    def double(self, x: Value, interpolation: str) -> Value:
        scales = self.build.constant(np.array([1, 1, *[2] * self._rank], np.float32))
        if interpolation == "bilinear":
            return self._same("Resize", x, "", scales, mode="linear")
        return self._same("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def halve(self, x: Value) -> Value:
        return self._same("MaxPool", x, kernel_shape=[2] * self._rank, strides=[2] * self._rank)

    def relu(self, x: Value, slope: float = 0) -> Value:
        return self._same("LeakyRelu", x, alpha=slope) if slope else self._same("Relu", x)

    def add(self, x: Value, y: Value) -> Value:
        return self._same("Add", x, y.name)

    def concat(self, parts: list[Value]) -> Value:
        return Value(
            self.build.op("Concat", *(part.name for part in parts), axis=1), sum(part.channels for part in parts)
        )


def yardstick(name: str) -> ModelProto:
    body, shape = DECODERS[name]
    rank = len(shape)
    blocks = OnnxBlocks(rank - 2)
    result = body(blocks, Value(blocks.build.transpose("x", channels_first(rank)), shape[-1]))
    blocks.build.transpose(result.name, channels_last(rank))
    nodes = blocks.build.finish("y")
    x, y = (
        helper.make_tensor_value_info(end, TensorProto.FLOAT, [*[None] * (rank - 1), channels])
        for end, channels in (("x", shape[-1]), ("y", result.channels))
    )
    constants = [attribute(node, "value") for node in nodes if is_op(node, "Constant")]
    graph = helper.make_graph([node for node in nodes if not is_op(node, "Constant")], name, [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
