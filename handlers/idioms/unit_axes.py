"""A Reshape that only adds or removes axes of size 1, as TFLite writes ExpandDims and Squeeze; or `x[:, None]`."""

from __future__ import annotations

import numpy as np
from tf2onnx import utils

from tf2onnx_ctpad.symbolic.expressions import Linear
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import become
from tf2onnx_ctpad_handlers.matching.shape_rules import ONE
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion


def respell_unit_axes(graph: Graph, conversion: Conversion) -> bool:
    if {"Reshape", "StridedSlice", "Squeeze", "ExpandDims"} & conversion.ops_of_the_user:
        return False
    sizes = SymbolicSizes(graph)
    nodes = [node for node in graph.get_nodes() if not node.need_skip()]
    nodes = [node for node in nodes if node.type == "Reshape" or _only_adds_axes(node, sizes)]
    shapes = [(node, sizes.shape(node.input[0]), _result(node, sizes)) for node in nodes]
    changed = False
    for node, before, after in shapes:
        if before and after and len(before) > 1 and (axes := _extra_units(*sorted((before, after), key=len))):
            changed = True
            if len(after) < len(before):
                become(graph, node, "Squeeze", node.input[:1], squeeze_dims=axes)
            else:
                _expand(graph, node, axes, after)
    return changed


def _only_adds_axes(node: Node, sizes: SymbolicSizes) -> bool:
    if node.type != "StridedSlice" or node.get_attr_value("shrink_axis_mask", 0):
        return False
    added, dots, begins, ends = (
        node.get_attr_value(f"{name}_mask", 0) for name in ("new_axis", "ellipsis", "begin", "end")
    )
    steps = sizes.integers(node.input[3]) or []
    return bool(added) and set(steps) == {1} and added | dots | (begins & ends) == (1 << len(steps)) - 1


def _result(node: Node, sizes: SymbolicSizes) -> list[Linear] | None:
    shape = sizes.shape(node.input[0])
    if node.type == "Reshape" or shape is None:
        return sizes.shape(node.output[0])
    added, dots = (node.get_attr_value(f"{name}_mask", 0) for name in ("new_axis", "ellipsis"))
    count = len(sizes.integers(node.input[3]) or ())
    skipped = len(shape) + added.bit_count() - count  # the further axes that an ellipsis stands for
    result = list(shape)
    for index in range(count):
        if added >> index & 1:
            result.insert(index + (skipped if 0 < dots < 1 << index else 0), ONE)
    return result


def _extra_units(shorter: list[Linear], longer: list[Linear]) -> list[int] | None:
    """Matching from the left keeps a batch of 1 in its place."""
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


def _expand(graph: Graph, node: Node, axes: list[int], result: list[Linear]) -> None:
    value = node.input[0]
    for count, axis in enumerate(axes, 1):
        inputs = [value, graph.make_const(utils.make_name(node.name), np.array(axis, np.int32)).output[0]]
        if count == len(axes):
            become(graph, node, "ExpandDims", inputs)
        else:
            shape = [size.value or -1 for index, size in enumerate(result) if index not in axes[count:]]
            types = {"shapes": [shape], "dtypes": [graph.get_dtype(value)]}
            value = graph.make_node("ExpandDims", inputs, skip_conversion=False, **types).output[0]
