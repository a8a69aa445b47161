"""A Reshape or a slice that only adds or removes axes of size 1. TFLite writes ExpandDims and Squeeze like that.

Reshape(x, [n, 1, length, c])  ->  ExpandDims(x, 1)
x[:, None]                     ->  ExpandDims(x, 1)
"""

from __future__ import annotations

import numpy as np

from tf2onnx_ctpad.shapes.expressions import ONE, Size
from tf2onnx_ctpad.shapes.operation import Span
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom


def _pattern(context: Context, node: Node) -> None:
    if node.type == "StridedSlice" and not _only_adds_axes(context, node):
        return
    before, after = context.shape(node.input[0]), context.shape(node.output[0])
    axes = _extra_unit_axes(*sorted((before, after), key=len))
    if not axes or len(before) < 2 or not after:
        return
    if len(after) < len(before):
        context.become(node, "Squeeze", node.input[:1], squeeze_dims=axes)
        return
    value = node.input[0]
    for count, axis in enumerate(axes, 1):
        inputs = [value, graphs.add_constant(node, np.array(axis, np.int32))]
        if count == len(axes):
            context.become(node, "ExpandDims", inputs)
        else:
            shape = graphs.as_declared([size for index, size in enumerate(after) if index not in axes[count:]])
            types = {"shapes": [shape], "dtypes": [context.graph.get_dtype(value)]}
            value = context.graph.make_node("ExpandDims", inputs, skip_conversion=False, **types).output[0]


def _only_adds_axes(context: Context, node: Node) -> bool:
    op = context.sizes.producer(node.output[0]) if node.get_attr_value("new_axis_mask") else None
    return op is not None and set(op.indices()) <= {None, Span()}


def _extra_unit_axes(shorter: list[Size], longer: list[Size]) -> list[int] | None:
    """Return the axes of size 1 that only `longer` has. Matching from the left keeps a batch of 1 in its place."""
    waiting = list(shorter)
    extra = []
    for axis, size in enumerate(longer):
        if waiting[:1] == [size]:
            del waiting[0]
        elif size == ONE:
            extra.append(axis)
        else:
            return None
    return None if waiting else extra


IDIOM = Idiom("unit axes", ("Reshape", "StridedSlice"), _pattern)
