"""Seeded random networks whose layers each see a window of their input, for tiles and streams.

All weights are positive and every function rises, so a change of any input that is read shows in the output.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper

from lab.cases.layer_space import Array
from lab.cases.onnx_layers import make_model

CHANNELS = 2


class Network:
    """Each method takes a tensor of two channels, and returns one."""

    def __init__(self, seed: int, rank: int, is_stream: bool) -> None:
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.rank, self.is_stream = rank, is_stream
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}

    def op(self, op_type: str, *inputs: str | Array | list[int], **attributes: Any) -> str:
        names = []
        for item in inputs:
            names.append(item if isinstance(item, str) else f"c{len(self.constants)}")
            if not isinstance(item, str):
                self.constants[names[-1]] = np.array(item, np.int64) if isinstance(item, list) else item
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def each(self, *choices: int) -> list[int]:
        return [self.random.choice(choices) for _ in range(self.rank)]

    def weights(self, *shape: int) -> Array:
        return np.asarray(self.numbers.uniform(0.5, 1.5, shape) / np.prod(shape[1:]), np.float32)

    def conv(self, x: str, stride: int = 1, keeps_size: bool = True, inputs: int = 2, outputs: int = 2) -> str:
        kernel, dilations = self.each(1, 2, 3, 4), self.each(1, 1, 1, 2) if stride == 1 else [1] * self.rank
        totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
        begins = [self.random.choice([total // 2, total]) for total in totals]
        padding: dict[str, Any] = {
            "pads": begins + [total - begin for total, begin in zip(totals, begins, strict=True)]
        }
        if max(dilations) == 1 and self.random.random() < 0.4:
            padding = {"auto_pad": self.random.choice(["SAME_UPPER", "SAME_LOWER"])}
        operands = self.weights(outputs, inputs, *kernel), self.weights(outputs) / 9
        attributes = {"strides": [stride] * self.rank, "dilations": dilations, **(padding if keeps_size else {})}
        return self.op("Conv", x, *operands, **attributes)

    def pool(self, x: str, stride: int = 1) -> str:
        kernel = self.each(stride, stride + 1, 3) if stride > 1 else self.each(2, 3)
        pads = [(size - 1) // 2 for size in kernel] + [size // 2 for size in kernel]
        counts = {"count_include_pad": self.random.randrange(2)} if self.is_stream or self.random.randrange(2) else {}
        op_type = "AveragePool" if counts and (not self.is_stream or self.random.randrange(3)) else "MaxPool"
        counts = counts if op_type == "AveragePool" else {}
        attributes = {"pads": pads} if stride == 1 or set(kernel) != {stride} else {}
        return self.op(op_type, x, kernel_shape=kernel, strides=[stride] * self.rank, **attributes, **counts)

    def transposed(self, x: str, stride: int = 2, keeps_size: bool = True) -> str:
        kernel = self.each(stride, stride + 1, 2 * stride, 2 * stride + 1)
        begins = [self.random.randint(0, size - stride) for size in kernel]
        pads = begins + [size - stride - begin for size, begin in zip(kernel, begins, strict=True)]
        operands = self.weights(2, 2, *kernel) * stride**self.rank, self.weights(2) / 9
        return self.op("ConvTranspose", x, *operands, strides=[stride] * self.rank, pads=pads if keeps_size else None)

    def resize(self, x: str, factor: float = 2) -> str:
        mode = self.random.choice(["nearest", "nearest", "linear"] if self.rank > 1 else ["nearest"])
        places = self.random.choice(["asymmetric", "half_pixel"])
        rounding = self.random.choice(["floor", "round_prefer_floor", "round_prefer_ceil", "ceil"])
        scales = np.array([1, 1, *[factor] * self.rank], np.float32)
        return self.op("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=places, nearest_mode=rounding)

    def shuffle(self, x: str, factor: int = 2) -> str:
        if self.rank == 2:
            return self.op("DepthToSpace", self.conv(x, outputs=2 * factor**2), blocksize=factor)
        if self.rank == 3:
            return self.resize(x, factor)
        rows = self.op("Transpose", self.conv(x, outputs=2 * factor), perm=[0, 2, 1])
        return self.op("Transpose", self.op("Reshape", rows, [0, -1, 2]), perm=[0, 2, 1])

    def pad(self, x: str, widths: list[int] | None = None) -> str:
        widths = widths or self.each(0, 1, 2) + self.each(0, 1, 2)
        pads, mode = (
            [0, 0, *widths[: self.rank], 0, 0, *widths[self.rank :]],
            self.random.choice(["reflect", "edge", ""]),
        )
        return (
            self.op("Pad", x, pads, mode=mode)
            if mode
            else self.op("Pad", x, pads, self.weights(1)[0] * self.random.randrange(2))
        )

    def padded_conv(self, x: str) -> str:
        begins = self.each(0, 1, 2)
        padded = self.pad(x, begins + [2 - begin for begin in begins])
        return self.op("Conv", padded, self.weights(2, 2, *[3] * self.rank))

    def crop(self, x: str) -> str:
        ends = [-end or 2**62 for end in self.each(0, 1, 3)]
        return self.op("Slice", x, self.each(0, 1, 2), ends, list(range(2, 2 + self.rank)))

    def dense(self, x: str) -> str:
        last = self.op("Transpose", x, perm=[0, *range(2, self.rank + 2), 1])
        product = self.op("MatMul", last, self.weights(2, 2))
        return self.op("Transpose", product, perm=[0, self.rank + 1, *range(1, self.rank + 1)])

    def activation(self, x: str) -> str:
        # A logarithm is not finite on the silence outside a stream.
        return self.op("Exp", self.op("Log", x)) if self.is_stream and self.random.randrange(2) else self.op("Relu", x)

    def recurrent(self, x: str) -> str:
        op_type, gates = self.random.choice([("GRU", 3), ("LSTM", 4), ("RNN", 1)])
        operands = self.weights(1, 2 * gates, 2), self.weights(1, 2 * gates, 2), self.weights(1, 4 * gates), ""
        first = [self.weights(1, 1, 2)] * self.random.randrange(2)
        y = self.op(op_type, self.op("Transpose", x, perm=[2, 0, 1]), *operands, *first, hidden_size=2)
        return self.op("Transpose", self.op("Squeeze", y, [1]), perm=[1, 2, 0])

    def keeping(self, x: str, depth: int) -> str:
        """Add layers that keep the size, at least at multiples of their strides."""
        steps: list[Callable[[str], str]] = [
            self.conv,
            self.conv,
            self.pool,
            self.padded_conv,
            self.dense,
            self.activation,
        ]
        steps += [self.recurrent] * (self.is_stream and self.rank == 1)
        if depth:
            steps += [lambda x: self.op("Add", x, self.keeping(x, depth - 1)), lambda x: self.level(x, depth - 1)] * 2
        for _ in range(self.random.randint(1, 2)):
            x = self.random.choice(steps)(x)
        return x

    def down(self, x: str, stride: int) -> str:
        return self.random.choice([self.conv, self.pool])(x, stride)

    def up(self, x: str, stride: int) -> str:
        ways: list[Callable[[str, int], str]] = [self.transposed, self.transposed, self.resize, self.shuffle]
        return self.random.choice(ways)(x, stride)

    def level(self, x: str, depth: int) -> str:
        stride = self.random.choice([2, 2, 3] if self.rank < 3 else [2])
        below = self.up(self.keeping(self.down(x, stride), depth), stride)
        return self.conv(self.op("Concat", below, x, axis=1), inputs=4)


def draw(seed: int, rank: int, is_stream: bool = False) -> ModelProto:
    net = Network(seed, rank, is_stream)
    steps: list[Callable[[str], str]] = [
        *[lambda x: net.keeping(x, 2 if rank < 3 else 1)] * 5,
        lambda x: net.conv(x, net.random.choice([1, 2]), keeps_size=False),
        lambda x: net.transposed(x, net.random.choice([1, 2, 3]), keeps_size=False),
        lambda x: net.down(x, 2),
        lambda x: net.up(x, 2),
        lambda x: net.resize(x, 0.5),
        net.pad,
        net.crop,
    ]
    x = "x"
    for _ in range(net.random.randint(1, 4 if rank == 1 else 2)):
        x = net.random.choice(steps)(x)
    net.nodes[-1].output[0] = "y"
    return make_model(net.nodes, {"x": ["n", CHANNELS, *"dhw"[-rank:]]}, {"y": rank + 2}, net.constants)
