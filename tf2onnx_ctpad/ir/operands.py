"""Reading a node's operands, also those that moved from attributes to inputs between opsets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, numpy_helper

from tf2onnx_ctpad.ir.nodes import Array, attribute, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.shapes.expressions import UNLIMITED
from tf2onnx_ctpad.shapes.traits import RESHAPING, Kind


def integers(scope: Scope, node: NodeProto, name: str, index: int) -> list[int] | None:
    """Return the attribute `name` or the constant input `index`: empty if omitted, and None if it is computed."""
    if not optional_input(node, index):
        return list(attribute(node, name, []))
    value = scope.constant(node.input[index])
    return None if value is None else [int(item) for item in value.ravel()]


@dataclass(frozen=True)
class SliceBounds:
    start: int
    end: int | None  # None runs to the end.


def sliced_axes(scope: Scope, node: NodeProto, rank: int) -> dict[int, SliceBounds | None] | None:
    """Return the axes that a Slice changes, with their bounds where those are constant and the step is 1."""
    if not is_op(node, "Slice"):
        return None
    starts, ends = integers(scope, node, "starts", 1), integers(scope, node, "ends", 2)
    axes, steps = integers(scope, node, "axes", 3), integers(scope, node, "steps", 4)
    axes = list(range(len(starts))) if axes == [] and starts else axes
    if not axes:
        return None
    if starts is None or ends is None or steps is None or set(steps) - {1}:
        return {axis % rank: None for axis in axes}
    shape = scope.shape(node.input[0]) or (None,) * rank
    changed: dict[int, SliceBounds | None] = {}
    for axis, start, end in zip(axes, starts, ends, strict=False):
        size = shape[axis % rank] or UNLIMITED
        bounds = SliceBounds(0 if start <= -size else start, None if end >= size else end)
        if bounds != SliceBounds(0, None):
            changed[axis % rank] = bounds
    return changed


def flipped_axes(scope: Scope, node: NodeProto, rank: int) -> set[int] | None:
    """Return the axes that a Slice reverses, if it does nothing else."""
    if not is_op(node, "Slice") or len(node.input) < 5:
        return None
    starts, ends, axes, steps = (integers(scope, node, "", index) or [0] for index in range(1, 5))
    is_flip = set(starts) == set(steps) == {-1} and max(ends) <= -UNLIMITED and integers(scope, node, "", 3)
    return {axis % rank for axis in axes} if is_flip else None


def filling(scope: Scope, name: str) -> float | None:
    """Return the number that every element of a tensor is proved to be, whatever its sizes."""
    node = scope.producer(name)
    if (value := scope.constant(name)) is not None:
        return (
            float(value.flat[0])
            if value.size and value.dtype.kind in "fiub" and (value == value.flat[0]).all()
            else None
        )
    if node is not None and is_op(node, "ConstantOfShape"):
        return float(numpy_helper.to_array(attribute(node, "value")).item()) if node.attribute else 0
    if node is not None and is_op(node, "Concat"):
        numbers = {filling(scope, part) for part in node.input}
        return numbers.pop() if len(numbers) == 1 else None
    return filling(scope, node.input[0]) if node is not None and is_kind(node, *RESHAPING, Kind.EXPAND) else None


# For each way to map a position back, the roundings under which a whole scale repeats every element equally.
_REPEATING = {
    b"asymmetric": (b"floor",),
    b"tf_half_pixel_for_nn": (b"floor",),
    b"half_pixel": (b"round_prefer_floor", b"round_prefer_ceil"),
    b"pytorch_half_pixel": (b"round_prefer_floor", b"round_prefer_ceil"),
}


def scales_index(scope: Scope, node: NodeProto) -> int:
    """Return which input of a Resize or an Upsample holds its scales."""
    return 2 if node.op_type == "Resize" and scope.opset >= 11 else 1


def nearest_scales(scope: Scope, node: NodeProto) -> Array | None:
    """Return the constant scale of every axis, if `node` resizes to the nearest neighbour."""
    if not is_op(node, "Resize", "Upsample") or attribute(node, "mode", b"nearest") != b"nearest":
        return None
    if attribute(node, "axes") or attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize":
        return None
    name = optional_input(node, scales_index(scope, node))
    scales = scope.constant(name) if name else np.array(attribute(node, "scales", ()), np.float32)
    return scales if scales is not None and scales.size else None


def repetitions(scope: Scope, node: NodeProto) -> list[int] | None:
    """Return how often `node` repeats each element along each axis, if it is a resize that does only that."""
    scales = nearest_scales(scope, node)
    if scales is None or (scales % 1).any() or scales.min() < 1:
        return None
    roundings = _REPEATING.get(attribute(node, "coordinate_transformation_mode", b"half_pixel"), ())
    if scales_index(scope, node) == 2 and attribute(node, "nearest_mode", b"round_prefer_floor") not in roundings:
        return None
    return [int(scale) for scale in scales]
