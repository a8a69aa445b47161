"""The nodes to which ONNX's shape inference may give a fixed size that onnxruntime does not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import NodeProto, TensorProto, numpy_helper

from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op, is_transposed_convolution, optional_input
from tf2onnx_ctpad.shapes.expressions import UNLIMITED
from tf2onnx_ctpad.shapes.onnx_operation import is_exact_scale
from tf2onnx_ctpad.shapes.traits import Kind

Stored = Mapping[str, TensorProto]
_SAME = (b"SAME_UPPER", b"SAME_LOWER")


def is_misinferred(node: NodeProto, stored: Stored) -> bool:
    try:
        if is_transposed_convolution(node):
            return _is_ambiguous_layer(node, stored)
        if is_kind(node, Kind.POOLING):
            return _is_ambiguous_pooling(node)
        if is_op(node, "Slice"):  # Going backwards, onnxruntime reads the largest number as the far end.
            bounds = zip(_values(node, 2, stored), _values(node, 4, stored), strict=False)
            return any(step < 0 and end >= UNLIMITED for end, step in bounds)
    except (TypeError, ValueError):
        return True  # The node is malformed, which its reader or the runtime reports.
    return is_op(node, "Attention")  # Inference takes its unknown sizes for 0.


def inexact_scales(node: NodeProto, stored: Stored) -> str | None:
    """Return a Resize's scales, if their products may round differently in float32 and in inference's float64."""
    index = 1 if len(node.input) == 2 else 2
    is_inexact = is_kind(node, Kind.RESIZE) and not all(map(is_exact_scale, _values(node, index, stored)))
    return node.input[index] if is_inexact else None


def _values(node: NodeProto, index: int, stored: Stored) -> list[Any]:
    tensor = stored.get(optional_input(node, index))
    if tensor is None or tensor.data_location == TensorProto.EXTERNAL:
        return []
    return list(numpy_helper.to_array(tensor).ravel().tolist())


def _is_ambiguous_layer(node: NodeProto, stored: Stored) -> bool:
    """The two disagree on SAME with an `output_padding` or a short kernel."""
    references = {item.name for item in node.attribute if item.ref_attr_name}
    if "auto_pad" not in references and attribute(node, "auto_pad") not in _SAME:
        return False
    if references:
        return True
    weights = stored.get(optional_input(node, 1))
    kernel = attribute(node, "kernel_shape") or (weights.dims[2:] if weights else [1])
    return any(attribute(node, "output_padding", ())) or min(kernel) < max(attribute(node, "strides", [1]))


def _is_ambiguous_pooling(node: NodeProto) -> bool:
    """The two disagree on SAME with a dilation, and on a last window that starts behind the input."""
    if attribute(node, "auto_pad") in _SAME and max(attribute(node, "dilations", [1])) > 1:
        return True
    if not attribute(node, "ceil_mode", 0):
        return False
    kernel = attribute(node, "kernel_shape")
    strides, pads = attribute(node, "strides", [1] * len(kernel)), attribute(node, "pads", [0] * 2 * len(kernel))
    return any(end + stride > size for size, stride, end in zip(kernel, strides, pads[len(kernel) :], strict=True))
