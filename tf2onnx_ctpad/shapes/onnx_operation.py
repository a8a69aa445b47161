"""Where an ONNX node keeps its operands, at any opset from 7 on."""

from __future__ import annotations

import itertools
import math
import operator

from tf2onnx_ctpad.shapes.bounds import least_symbols, least_value
from tf2onnx_ctpad.shapes.expressions import UNLIMITED, ZERO, Size, axis_size, product_of
from tf2onnx_ctpad.shapes.operation import (
    Index,
    Operation,
    Sizes,
    Span,
    Unproved,
    Window,
    constant,
    lengths,
)
from tf2onnx_ctpad.shapes.traits import Kind


class OnnxOperation(Operation):
    @property
    def function(self) -> str:
        return "" if self.attribute("fmod", 0) else self.type

    def axis(self) -> int:
        return int(self.attribute("axis", {Kind.FLATTEN: 1, Kind.TOP_K: -1}.get(self.traits.kind, 0)))

    def axes(self) -> list[int] | None:
        axes = self.integers(1, "axes")
        if not axes and self.traits.kind is Kind.SQUEEZE and self.has_input(1):
            raise Unproved  # Runtimes disagree on an empty list here.
        return axes if axes or self.attribute("noop_with_empty_axes", 0) else None

    def keeps_reduced_axes(self) -> bool:
        return bool(self.attribute("keepdims", 1))

    def channel_axis(self) -> int:
        return 1

    def concatenated(self) -> range:
        return range(len(self.inputs))

    def reshape_target(self) -> list[Size]:
        """A 0 keeps the input's size. So a computed size counts only if it is 0 for no input but an empty one."""
        target = self.values(1)
        if self.attribute("allowzero", 0):
            return list(target)
        shape = self.sizes.shape(self.inputs[0]) or []
        least = least_symbols((size, 1) for size in shape) if any(size.terms for size in target) else {}

        def meant(axis: int, size: Size) -> Size:
            if size == ZERO:
                return self.shape()[axis]
            is_safe = not size.terms or size in shape or least_value(size, least) > 0 or axis >= len(shape) > 0
            return size if is_safe or self._divides_the_elements(size) else axis_size(self.outputs[0], axis)

        return list(itertools.starmap(meant, enumerate(target)))

    def _divides_the_elements(self, size: Size) -> bool:
        """Return whether the size is a factor of the number of elements, by the form of their expressions."""
        shape = self.sizes.shape(self.inputs[0])
        return shape is not None and size.is_never_negative and product_of(shape).divided_exactly(size) is not None

    def indices(self) -> list[Index]:
        starts, ends = self.values(1, "starts"), self.values(2, "ends")
        axes = self.integers(3, "axes") or range(len(starts))
        steps = self.integers(4) or [1] * len(starts)
        indices: list[Index] = [Span()] * len(self.shape())
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            size = self.shape()[axis]
            if step < 0 and start != Size(-1) and not (start.is_never_negative or (size + start).is_never_negative):
                raise Unproved  # ONNX clamps such a start to the first element, and Python takes nothing.
            if step < 0 and (end.value or 0) >= UNLIMITED:
                raise Unproved  # onnxruntime departs from the specification here.
            indices[axis] = Span(start, end, step)
        return indices

    def pads(self) -> list[Size]:
        pads = self.values(1, "pads")
        axes = self.integers(3) or range(len(self.shape()))
        added = [ZERO] * len(self.shape())
        for axis, begin, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
            added[axis] = begin + end
        return added

    def windows(self) -> list[Window]:
        kernel = self.attribute("kernel_shape", None) or list(map(constant, self.shape(1)[2:]))
        rank = len(kernel)
        strides, dilations = (self.attribute(name, None) or [1] * rank for name in ("strides", "dilations"))
        auto_pad = self.attribute("auto_pad", b"NOTSET")
        pads = (self.attribute("pads", None) if auto_pad != b"VALID" else None) or [0] * 2 * rank
        is_same = auto_pad.startswith(b"SAME")
        if rounds_up := self.attribute("ceil_mode", 0):
            is_agreed = not any(pads) and not is_same and all(map(operator.ge, kernel, strides))
            pads = [*pads[:rank], *(stride - 1 for stride in strides)]
        if (rounds_up and not is_agreed) or (is_same and max(dilations) > 1):
            raise Unproved  # Runtimes and their releases disagree on these sizes.
        return [
            Window((size - 1) * dilation + 1, stride, None if is_same else pads[axis] + pads[axis + rank])
            for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True))
        ]

    def steps(self, size: Size, window: Window) -> Size | None:
        """Where the input is shorter than the window, onnxruntime rounds toward zero and so still takes one step."""
        if (
            window.padding is None
            or window.padding >= window.span - 1
            or (size + (window.padding - window.span)).is_never_negative
        ):
            return super().steps(size, window)
        last_start = (size + window.padding - window.span).divided_exactly(Size(window.stride))
        return None if last_start is None else last_start + 1

    def output_channels(self) -> Size:
        return self.shape(1)[0]

    def transposed_convolution_shape(self) -> Sizes:
        """SAME and `output_shape` give no sizes, since `fix --match` decides what they mean."""
        batch, _, *sizes = self.shape()
        extras = self.attribute("output_padding", None) or [0] * len(sizes)
        is_explicit = not self.attribute("output_shape", None)
        spatial = [
            (size - 1) * window.stride + window.span - window.padding + extra
            if is_explicit and window.padding is not None
            else None
            for size, window, extra in zip(sizes, self.windows(), extras, strict=True)
        ]
        return [batch, self.shape(1)[1] * self.attribute("group", 1), *spatial]

    def resized_shape(self) -> Sizes:
        is_plain = self.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        is_crop = self.attribute("coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
        if is_crop or not is_plain:
            raise Unproved
        if self.has_input(3) and self.values(3):
            given = lengths(self.values(3))
            return self._along_its_axes(given) if self.attribute("axes", None) else given
        index = 1 if len(self.inputs) == 2 else 2
        scales = self.sizes.constant(self.inputs[index]) if self.has_input(index) else self.attribute("scales", None)
        if scales is None:
            raise Unproved
        before = [self.shape()[axis] for axis in self.attribute("axes", None) or range(len(self.shape()))]
        return self._along_its_axes([_scaled(size, float(scale)) for size, scale in zip(before, scales, strict=True)])

    def _along_its_axes(self, sizes: Sizes) -> Sizes:
        shape: list[Size | None] = list(self.shape())
        for axis, size in zip(self.attribute("axes", None) or range(len(shape)), sizes, strict=True):
            shape[axis] = size
        return shape

    def transposed_operands(self) -> tuple[bool, bool]:
        return bool(self.attribute("transA", 0)), bool(self.attribute("transB", 0))


def is_exact_scale(scale: float) -> bool:
    """Return whether a runtime's float32 product of a size and `scale` is exact."""
    return float(scale).is_integer() or math.frexp(scale)[0] == 0.5


def _scaled(size: Size, scale: float) -> Size | None:
    if not is_exact_scale(scale):
        return None
    return size * int(scale) if scale >= 1 else size // int(1 / scale)
