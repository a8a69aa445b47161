"""Where a TensorFlow op keeps its operands."""

from __future__ import annotations

import itertools

from tf2onnx_ctpad.shapes.expressions import Size, axis_size
from tf2onnx_ctpad.shapes.operation import Index, Operation, Sizes, Span, Unproved, Window, constant, lengths
from tf2onnx_ctpad.shapes.traits import Kind

_ONNX_NAMES = {
    **dict.fromkeys(("StopGradient", "Snapshot"), "Identity"),
    **{"AddV2": "Add", "TruncateDiv": "Div", "FloorMod": "Mod", "Mod": "", "Maximum": "Max", "Minimum": "Min"},
    **{"LessEqual": "LessOrEqual", "GreaterEqual": "GreaterOrEqual", "SelectV2": "Where"},
    **{"Prod": "ReduceProd", "Sum": "ReduceSum"},
}
_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
_AXIS_INPUTS = {"ConcatV2": -1, "Split": 0, "SplitV": 2, "GatherV2": 2, "ArgMax": 1, "ArgMin": 1}


class TensorFlowOperation(Operation):
    @property
    def data(self) -> int:
        return {"Split": 1}.get(self.type, 2 if self.traits.kind is Kind.TRANSPOSED_CONVOLUTION else 0)

    @property
    def function(self) -> str:
        return _ONNX_NAMES.get(self.type, self.type)

    def axis(self) -> int:
        if self.attribute("batch_dims", 0):
            raise Unproved
        if self.type in _AXIS_INPUTS:
            return self.integers(_AXIS_INPUTS[self.type])[0]
        return int(self.attribute("axis", -1 if self.traits.kind is Kind.TOP_K else 0))

    def axes(self) -> list[int] | None:
        if self.traits.kind is Kind.SQUEEZE:
            return list(self.attribute("squeeze_dims", ())) or None
        if not self.has_input(1):
            raise Unproved
        return self.integers(1)

    def keeps_reduced_axes(self) -> bool:
        return bool(self.attribute("keep_dims", 0))

    def channel_axis(self) -> int:
        return 1 if self.attribute("data_format", b"NHWC").startswith(b"NC") else len(self.shape(self.data)) - 1

    def concatenated(self) -> range:
        return range(len(self.inputs) - (self.type == "ConcatV2"))

    def reshape_target(self) -> list[Size]:
        return list(self.array(1).ravel())

    def indices(self) -> list[Index]:
        if self.type == "Slice":
            return list(map(self._span, itertools.count(), self.values(1), self.values(2)))
        entries = list(zip(self.values(1), self.values(2), self.integers(3), strict=True))
        indices: list[Index] = []
        ellipsis = len(entries)
        for position, (begin, end, step) in enumerate(entries):
            flags = {name for name in _MASKS if self.attribute(f"{name}_mask", 0) >> position & 1}
            if "ellipsis" in flags:
                ellipsis = position
            elif "new_axis" in flags:
                indices.append(None)
            elif "shrink_axis" in flags:
                indices.append(begin)
            else:
                indices.append(Span(None if "begin" in flags else begin, None if "end" in flags else end, step))
        indices[ellipsis:ellipsis] = [Span()] * (len(self.shape()) - sum(index is not None for index in indices))
        return indices

    def _span(self, axis: int, begin: Size, length: Size) -> Span:
        """A length of -1 takes all that is left, so one that may be negative proves nothing about the end."""
        if length == Size(-1):
            return Span(begin, self.shape()[axis], is_in_bounds=True)
        return Span(begin, begin + (length if length.is_never_negative else axis_size(self.outputs[0], axis)), 1, True)

    def pads(self) -> list[Size]:
        pads = self.values(1)
        return [begin + end for begin, end in zip(pads[::2], pads[1::2], strict=True)]

    def windows(self) -> list[Window]:
        rank = len(self.shape())
        spatial = [axis for axis in range(1, rank) if axis != self.channel_axis()]
        strides, dilations = (self.attribute(name, None) or [1] * rank for name in ("strides", "dilations"))
        if self.traits.kind is Kind.POOLING:
            whole = self.attribute("ksize", ())
            if {values[axis] for values in (whole, strides) for axis in (0, self.channel_axis())} != {1}:
                raise Unproved
            kernel = [whole[axis] for axis in spatial]
        else:
            kernel = list(map(constant, self.shape(1)[:-2]))
        padding = self.attribute("padding", b"")
        pads = self.attribute("explicit_paddings", ()) if padding == b"EXPLICIT" else [0] * 2 * rank
        return [
            Window(
                (size - 1) * dilations[axis] + 1,
                strides[axis],
                None if padding == b"SAME" else pads[2 * axis] + pads[2 * axis + 1],
            )
            for axis, size in zip(spatial, kernel, strict=True)
        ]

    def output_channels(self) -> Size:
        *_, inputs, outputs = self.shape(1)
        return inputs * outputs if self.type == "DepthwiseConv2dNative" else outputs

    def transposed_convolution_shape(self) -> Sizes:
        shape = self.shape(self.data)
        requested = lengths(self.values(0))
        if len(requested) == len(shape) - 2:  # Only the spatial sizes are given.
            requested.insert(0, None)
            requested.insert(self.channel_axis(), None)
        return [shape[0], *requested[1:]]

    def resized_shape(self) -> Sizes:
        batch, _, _, channels = self.shape()
        return [batch, *self.values(1), channels]

    def transposed_operands(self) -> tuple[bool, bool]:
        left, right = ("transpose_a", "transpose_b") if self.type == "MatMul" else ("adj_x", "adj_y")
        return bool(self.attribute(left, 0)), bool(self.attribute(right, 0))
