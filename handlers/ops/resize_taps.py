"""The taps of a resize at sizes that are known only at run time, computed step by step as TensorFlow computes them.

Each function returns the input pixels and their weights for one axis, both as [taps, output pixels]. A tap that does
not count points at a pixel that does, so a NaN spreads no further than in TensorFlow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op

_FLOAT = TensorProto.FLOAT
_STEPS = 1024  # TensorFlow rounds a bicubic position to this many steps of a pixel.
_NO_WEIGHT = 1000 * float(np.finfo(np.float32).tiny)
Taps = tuple[str, str]


class Axis:
    """One spatial axis of a resize, with float32 arithmetic in which an operand may be a Python number."""

    def __init__(self, op: Op, axis: int) -> None:
        self.op = op
        self.build: Builder = op.build
        self.index = axis - 1
        self.count = self.build.op(
            "Gather", op.cast(1, TensorProto.INT64), self.build.number(axis - 1, TensorProto.INT64)
        )
        self.size, self.wanted = (
            self.build.cast(name, _FLOAT) for name in (self.build.size(op.inputs[0], axis), self.count)
        )

    def __call__(self, op_type: str, *operands: str | float) -> str:
        return self.build.op(
            op_type, *(item if isinstance(item, str) else self.build.number(item) for item in operands)
        )

    def outputs(self) -> str:
        return self.build.cast(self.build.count_to(self.count), _FLOAT)

    def step(self) -> str:
        """Return how far the input advances for each output pixel."""
        step = self("Div", self.size, self.wanted)
        if not self.op.attribute("align_corners"):
            return step
        inner = self("Div", self("Sub", self.size, 1), self("Max", self("Sub", self.wanted, 1), 1))
        return self("Where", self("Greater", self("Min", self.size, self.wanted), 1), inner, step)

    def on_device(self, scalar: str) -> str:
        """A Range takes its operands from the host, so a range of one number gets it to the GPU without a copy."""
        return scalar if self.build.opset < 11 else self("Range", scalar, self("Add", scalar, 4), 8)

    def last(self) -> str:
        return self.on_device(self("Sub", self.size, 1))

    def offsets(self, count: str) -> str:
        """Return a column of the numbers below `count`."""
        return self.build.unsqueeze(self.build.cast(self.build.count_to(self.build.as_int64(count)), _FLOAT), [1])

    def clamped(self, pixels: str, last: str) -> str:
        return self("Min", self("Max", pixels, 0), last)

    def where(self, condition: str, value: str) -> str:
        return self("Where", condition, value, 0)

    def normalised(self, weights: str) -> str:
        total = self.build.reduce("ReduceSum", weights, [0])
        return self.where(self("Greater", self("Abs", total), _NO_WEIGHT), self("Div", weights, total))


def linear(on: Axis) -> Taps:
    """This is without half-pixel centres or aligned corners, which ONNX's Resize has from opset 11."""
    positions = on("Mul", on.outputs(), on.on_device(on.step()))
    first = on("Floor", positions)
    share = on("Sub", positions, first)
    pixels = on("Min", on("Add", first, on.build.constant(np.array([[0], [1]], np.float32))), on.last())
    return pixels, on("Abs", on("Sub", on.build.constant(np.array([[1], [0]], np.float32)), share))


def bicubic(on: Axis) -> Taps:
    is_centred = on.op.attribute("half_pixel_centers")
    step = on.on_device(on.step())
    positions = (
        on("Sub", on("Mul", on("Add", on.outputs(), 0.5), step), 0.5) if is_centred else on("Mul", on.outputs(), step)
    )
    first = on("Floor", positions)
    rounded = on.build.as_int64(on("Round", on("Mul", on("Sub", positions, first), _STEPS)))
    offsets = np.arange(-1, 3, dtype=np.float32)[:, None]
    distances, a = np.abs(np.linspace(0, 1, _STEPS + 1) - offsets), -0.5 if is_centred else -0.75
    table = np.where(
        distances <= 1, np.polyval([a + 2, -a - 3, 0, 1], distances), a * np.polyval([1, -5, 8, -4], distances)
    )
    weights = on.build.op("Gather", on.build.constant(table.astype(np.float32)), rounded, axis=1)
    wanted = on("Add", first, on.build.constant(offsets))
    pixels = on.clamped(wanted, on.last())
    return pixels, on.normalised(on.where(on("Equal", pixels, wanted), weights)) if is_centred else weights


def area(on: Axis) -> Taps:
    host_step, outputs = on.step(), on.outputs()
    step = on.on_device(host_step)
    begins, ends = on("Mul", outputs, step), on("Mul", on("Add", outputs, 1), step)
    wanted = on("Add", on("Floor", begins), on.offsets(on("Add", on("Ceil", host_step), 1)))
    overlaps = on("Relu", on("Sub", on("Min", on("Add", wanted, 1), ends), on("Max", wanted, begins)))
    return on.clamped(on("Min", wanted, on("Sub", on("Ceil", ends), 1)), on.last()), on("Div", overlaps, step)


def scaled_and_translated(on: Axis) -> Taps:
    radius, kernel = _KERNELS[on.op.attribute("kernel_type", "lanczos3")]
    index = on.build.number(on.index, TensorProto.INT64)
    scale, shift = (on.build.op("Gather", on.op.inputs[position], index) for position in (2, 3))
    host_step = on("Reciprocal", scale)
    host_width = on("Max", host_step, 1) if on.op.attribute("antialias", 1) else on.build.number(1)
    step, width, size = map(on.on_device, (host_step, host_width, on.size))
    centres = on("Sub", on("Mul", on("Add", on.outputs(), 0.5), step), on.on_device(on("Mul", host_step, shift)))
    reach, last = on("Mul", width, radius), on("Sub", size, 1)
    first = on.clamped(on("Ceil", on("Sub", on("Sub", centres, reach), 0.5)), last)
    final = on.clamped(on("Floor", on("Sub", on("Add", centres, reach), 0.5)), last)
    count = on("Min", on("Add", on("Mul", on("Ceil", on("Mul", host_width, radius)), 2), 1), on.size)
    wanted = on("Add", first, on.offsets(count))
    distances = on("Abs", on("Mul", on("Sub", on("Add", wanted, 0.5), centres), on("Reciprocal", width)))
    is_outside = on("Or", on("Greater", wanted, final), on("Or", on("Less", centres, 0), on("Greater", centres, size)))
    return on("Min", wanted, final), on.normalised(on.where(on("Not", is_outside), kernel(on, distances)))


def _lanczos(radius: int, on: Axis, x: str) -> str:
    angle = on("Mul", x, math.pi)
    wave = on("Mul", on("Mul", on("Sin", angle), on("Sin", on("Div", angle, radius))), radius)
    value = on("Where", on("Greater", x, 1e-3), on("Div", wave, on("Mul", angle, angle)), 1)
    return on.where(on("Less", x, radius), value)


def _cubic(near: list[float], far: list[float], on: Axis, x: str) -> str:
    def polynomial(coefficients: list[float]) -> str:
        value = on.build.number(coefficients[0])
        for coefficient in coefficients[1:]:
            value = on("Add", on("Mul", value, x), coefficient)
        return value

    return on("Where", on("Less", x, 1), polynomial(near), on.where(on("Less", x, 2), polynomial(far)))


# Each kernel has its radius, and gives the weight at a distance.
_KERNELS: dict[str, tuple[float, Callable[[Axis, str], str]]] = {
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda on, x: on.where(on("Less", x, 1.5), on("Exp", on("Mul", on("Mul", x, x), -2)))),
    "box": (1, lambda on, x: on("Mul", on("Add", on("Sign", on("Sub", 0.5, x)), 1), 0.5)),
    "triangle": (1, lambda on, x: on("Relu", on("Sub", 1, x))),
    "keyscubic": (2, partial(_cubic, [1.5, -2.5, 0, 1], [-0.5, 2.5, -4, 2])),
    "mitchellcubic": (2, partial(_cubic, [7 / 6, -2, 0, 8 / 9], [-7 / 18, 2, -10 / 3, 16 / 9])),
}
