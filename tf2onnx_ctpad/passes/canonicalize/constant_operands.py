"""Giving a node constant operands in place of ones that are computed from sizes.

Reshape(x, [n, h, w, 2, 4])             ->  Reshape(x, [0, 0, 0, 2, 4])
Slice(x, starts=[0], ends=[length - 1]) ->  Slice(x, starts=[0], ends=[-1])
Resize(x, sizes=[n, c, 2 * h, 2 * w])   ->  Resize(x, scales=[1, 1, 2, 2])
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad.ir.nodes import edited, label, traits_of
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.shapes.expressions import ZERO, Size, is_at_most, whole_factor
from tf2onnx_ctpad.shapes.operation import Operation, Unproved
from tf2onnx_ctpad.shapes.shape_rules import remaining_size
from tf2onnx_ctpad.shapes.traits import Kind


def with_constant_operands(scope: Scope, node: NodeProto) -> list[NodeProto] | None:
    """Return the nodes that take the place of `node`, or None if it has no such form."""
    rewrite = _REWRITES.get(traits_of(node).kind)
    op = scope.sizes.producer(node.output[0]) if rewrite else None
    if rewrite is None or op is None or all(scope.constant(name) is not None for name in node.input[1:] if name):
        return None
    build = scope.builder(label(node))
    try:
        replacement = rewrite(op, node, build)
    except (Unproved, IndexError, ValueError):  # The last two come from a malformed node, which the runtime reports.
        return None
    return [*build.nodes, replacement]


def _reshape(op: Operation, node: NodeProto, build: Builder) -> NodeProto:
    """In ONNX, 0 keeps the input's size on that axis, and -1 takes what is left."""
    shape, wanted = op.sizes.shape(op.inputs[0]), op.reshape_target()
    target = []
    for axis, size in enumerate(wanted):
        if size.value is not None:
            target.append(size.value)
        else:
            target.append(0 if shape is not None and shape[axis : axis + 1] == [size] else -1)
    if ZERO in wanted or target.count(-1) > 1:
        raise Unproved
    if -1 in target and Size(-1) not in wanted:
        # Beside an empty batch, our -1 could stand for any size. Unproved, it would also hide a target that is wrong.
        rest = wanted.pop(target.index(-1))
        if 0 in target or rest != remaining_size(op.shape(), wanted):
            raise Unproved
    return edited(node, [node.input[0], build.integers(target)], allowzero=None)


def _slice(op: Operation, node: NodeProto, build: Builder) -> NodeProto:
    starts, ends = op.values(1), op.values(2)
    axes = op.integers(3) or range(len(starts))
    steps = op.integers(4)
    sizes = [op.shape()[axis] for axis in axes]
    is_forward = min(steps, default=1) > 0
    bounds = [
        [_constant_bound(bound, size, is_forward) for bound, size in zip(side, sizes, strict=True)]
        for side in (starts, ends)
    ]
    return edited(node, [node.input[0], *map(build.integers, [*bounds, axes, *[steps] * bool(steps)])])


def _constant_bound(bound: Size, size: Size, is_forward: bool) -> int:
    if bound.value is not None:
        return bound.value
    if is_forward and is_at_most(size, bound):
        return TO_THE_END
    from_the_end = (bound - size).value
    if not is_forward or from_the_end is None or not bound.is_never_negative:  # A negative bound would wrap around.
        raise Unproved
    return from_the_end


def _resize(op: Operation, node: NodeProto, build: Builder) -> NodeProto:
    if not op.has_input(3):
        raise Unproved
    factors = [
        wanted and whole_factor(size, wanted) for size, wanted in zip(op.shape(), op.resized_shape(), strict=True)
    ]
    if not all(factors):
        raise Unproved
    return edited(node, [*node.input[:2], build.constant(np.array(factors, np.float32))])


_REWRITES: dict[Kind, Callable[[Operation, NodeProto, Builder], NodeProto]] = {
    Kind.RESHAPE: _reshape,
    Kind.SLICE: _slice,
    Kind.RESIZE: _resize,
}
