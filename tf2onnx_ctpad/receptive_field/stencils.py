"""Which input elements each output element of one node reads, along one axis."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from tf2onnx_ctpad.conv_transpose.layer import read_layer
from tf2onnx_ctpad.conv_transpose.windows import resolve
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.shapes.expressions import Size


class Obstacle(Exception):
    """A node through which an axis cannot be followed. The message goes on from the node's name."""


class Unsettled(Obstacle):
    """It may be followed at lengths that differ by a larger multiple."""


class WrongLength(Obstacle):
    """The model does not run at this length."""


class TooShort(WrongLength):
    """It would at a greater one."""


@dataclass(frozen=True)
class Stencil:
    """Input i lies at `i * up`, and output j reads the `span` places from `j * down - before` on."""

    up: int = 1
    down: int = 1
    before: int = 0
    span: int = 1
    passes_the_end: bool = False  # A convolution or pooling has padding there.

    @staticmethod
    def of_blocks(ratio: Fraction) -> Stencil:
        """Each block of inputs gives one block of outputs, as in a pixel shuffle."""
        up, down = ratio.numerator, ratio.denominator
        return Stencil(up, down, up - 1, up + down - 1)

    @property
    def shift(self) -> int:
        """By how many places the first output begins behind the first input. Training takes up half of one."""
        return int(Fraction(self.span - 1 + self.up - self.down, 2) - self.before)

    def within(self, first: int, last: int) -> tuple[int, int]:
        """Return the first and the last output that read only the inputs from `first` to `last`."""
        lowest = ((first - 1) * self.up + self.before) // self.down + 1
        return lowest, ((last + 1) * self.up + self.before - self.span) // self.down


def _span_and_stride(node: Node, index: int) -> tuple[int, int]:
    kernel = node.attribute("kernel_shape", {index: node.input(1).size(index + 2) if node.input(1) else None})[index]
    if not kernel:
        raise Obstacle("has a kernel whose size is not known")
    stride, dilation = (node.attribute(name, {index: 1})[index] for name in ("strides", "dilations"))
    return (kernel - 1) * dilation + 1, stride


def window_pads(node: Node, index: int, size: Size) -> tuple[int, int]:
    """Return a convolution's or a pooling's pads along its spatial axis `index`, whose input has `size`."""
    (span, stride), auto_pad = _span_and_stride(node, index), node.attribute("auto_pad", b"NOTSET")
    if not auto_pad.startswith(b"SAME"):
        pads = node.attribute("pads", []) if auto_pad == b"NOTSET" else []
        return (pads[index], pads[index + len(pads) // 2]) if pads else (0, 0)
    rest = ((size - 1) % stride).value
    if rest is None and span > 1 + (auto_pad == b"SAME_UPPER"):  # A smaller window is padded only at its end.
        raise Unsettled("has padding that depends on the length")
    total = max(span - 1 - (rest or 0), 0)
    before = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
    return before, total - before


def of_window(node: Node, index: int, size: Size, least: int) -> Stencil:
    (span, stride), (before, after) = _span_and_stride(node, index), window_pads(node, index, size)
    if least + before + after < span:
        raise TooShort("has a window that is longer than its input")
    return Stencil(1, stride, before, span, bool(after or node.attribute("ceil_mode")))


def of_transposed(node: Node, index: int) -> Stencil:
    layer = read_layer(node.scope, node.proto)
    if not layer.kernel or layer.output_shape or (windows := resolve(layer, "ort")) is None:
        raise Obstacle("has a fixed output size")
    axis = layer.axes[index]
    return Stencil(axis.stride, 1, axis.span - 1 - windows[index].begin, axis.span)


def of_resize(node: Node, ratio: Fraction) -> Stencil:
    """Output j samples the input at `j / ratio + offset`."""
    up, down = ratio.numerator, ratio.denominator
    is_old = node.is_op("Upsample") or node.scope.opset < 11
    mode = node.attribute("mode", b"nearest")
    half = Fraction(1, 2) / ratio
    offsets = {b"asymmetric": 0 * half, b"tf_half_pixel_for_nn": half}
    offsets |= dict.fromkeys((b"half_pixel", b"pytorch_half_pixel", b"half_pixel_symmetric"), half - Fraction(1, 2))
    offset = offsets.get(node.attribute("coordinate_transformation_mode", b"asymmetric" if is_old else b"half_pixel"))
    if offset is None:
        raise Obstacle("places its samples by the length of the whole axis, as with aligned corners")
    if min(up, down) > 1 or (mode == b"nearest" and down & (down - 1)):  # float32 would decide some of its ties.
        raise Obstacle(f"resizes by {ratio}, which is no whole factor or power of 2")
    centre = offset * up
    if mode != b"nearest":
        reach = (2 if mode == b"cubic" else 1) * (max(up, down) if node.attribute("antialias") else up)
        low, high = math.floor(centre - reach) + 1, math.ceil(centre + reach) - 1
    else:
        rounding = node.attribute("nearest_mode", b"floor" if is_old else b"round_prefer_floor")
        middle = centre + {b"floor": -1, b"ceil": 1}.get(rounding, 0) * Fraction(up, 2)
        is_closed_below = rounding in (b"ceil", b"round_prefer_floor")
        low = math.ceil(middle - Fraction(up, 2)) if is_closed_below else math.floor(middle - Fraction(up, 2)) + 1
        high = low + up - 1
    return Stencil(up, down, -low, high - low + 1)
