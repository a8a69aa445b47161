"""tf.image's colour ops, as arithmetic on the three channels. Stock's saturation puts them in another order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from tf2onnx_ctpad_handlers.ops.op import Op


class _Pixels:
    """An op's input, split along its last axis, and the terms that the colour ops share."""

    def __init__(self, op: Op) -> None:
        if op.build.opset < 11:
            op.refuse("needs opset 11 or later")
        self.op = op.build.op
        self.dtype = TensorProto.DOUBLE if op.dtype() == TensorProto.DOUBLE else TensorProto.FLOAT
        self.image = op.cast(0, self.dtype)
        self.channels = op.build.split(self.image, [1, 1, 1], -1)
        self.high = self.op("Max", *self.channels)
        self.low = self.op("Min", *self.channels)
        self.chroma = self.op("Sub", self.high, self.low)
        self._build = op.build

    def number(self, value: float | list[float]) -> str:
        return self._build.constant(np.array(value, helper.tensor_dtype_to_np_dtype(self.dtype)))

    def ratio(self, above: str, below: str) -> str:
        """Return the quotient, or 0 where the divisor is not positive."""
        return self.op("Where", self.op("Greater", below, self.number(0)), self.op("Div", above, below), self.number(0))

    def within_0_and_1(self, value: str) -> str:
        return self.op("Min", self.op("Max", value, self.number(0)), self.number(1))

    def hue(self) -> str:
        """Return the hue in turns, from -1/6 to 5/6."""
        red, green, blue = self.channels

        def sixths(first: str, second: str, start: int) -> str:
            return self.op("Add", self.ratio(self.op("Sub", first, second), self.chroma), self.number(start))

        otherwise = self.op("Where", self.op("Equal", green, self.high), sixths(blue, red, 2), sixths(red, green, 4))
        position = self.op("Where", self.op("Equal", red, self.high), sixths(green, blue, 0), otherwise)
        return self.op("Div", position, self.number(6))

    def wrapped(self, turns: str) -> str:
        return self.op("Sub", turns, self.op("Floor", turns))

    def pure_colour(self, hue: str) -> str:
        """Return red, green and blue at full saturation. Each is a clipped triangle of the hue."""
        distance = self.op("Abs", self.op("Sub", self.op("Mul", hue, self.number(6)), self.number([3, 2, 4])))
        slope = self.op("Mul", distance, self.number([1, -1, -1]))
        return self.within_0_and_1(self.op("Add", slope, self.number([-1, 2, 2])))


def _rgb_to_hsv(pixels: _Pixels) -> str:
    saturation = pixels.ratio(pixels.chroma, pixels.high)
    return pixels.op("Concat", pixels.wrapped(pixels.hue()), saturation, pixels.high, axis=-1)


def _hsv_to_rgb(pixels: _Pixels) -> str:
    hue, saturation, value = pixels.channels
    grey = pixels.op("Sub", pixels.number(1), saturation)
    return pixels.op("Mul", pixels.op("Add", grey, pixels.op("Mul", saturation, pixels.pure_colour(hue))), value)


def _adjust_hue(pixels: _Pixels, delta: str) -> str:
    colour = pixels.pure_colour(pixels.wrapped(pixels.op("Add", pixels.hue(), delta)))
    return pixels.op("Add", pixels.low, pixels.op("Mul", pixels.chroma, colour))


def _adjust_saturation(pixels: _Pixels, scale: str) -> str:
    """The hue and the highest channel stay, so each channel's distance from that grows as the chroma does."""
    saturation = pixels.within_0_and_1(pixels.op("Mul", pixels.ratio(pixels.chroma, pixels.high), scale))
    growth = pixels.ratio(pixels.op("Mul", saturation, pixels.high), pixels.chroma)
    return pixels.op("Sub", pixels.high, pixels.op("Mul", pixels.op("Sub", pixels.high, pixels.image), growth))


FORMULAS: dict[str, Callable[..., str]] = {
    "RGBToHSV": _rgb_to_hsv,
    "HSVToRGB": _hsv_to_rgb,
    "AdjustHue": _adjust_hue,
    "AdjustSaturation": _adjust_saturation,
}


def colour(op: Op) -> None:
    pixels = _Pixels(op)
    value = FORMULAS[op.type](pixels, *(op.cast(index, pixels.dtype) for index in range(1, len(op.inputs))))
    op.finish(value if pixels.dtype == op.dtype() else op.build.cast(value, op.dtype()))
