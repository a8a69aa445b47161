"""Reading the operands that moved from attributes to inputs between opsets."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.graph.nodes import attribute, is_op, optional_input
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.symbolic.expressions import UNLIMITED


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
        bounds = SliceBounds(start, None if end >= (shape[axis % rank] or UNLIMITED) else end)
        if bounds != SliceBounds(0, None):
            changed[axis % rank] = bounds
    return changed
