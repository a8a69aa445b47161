"""A product that keeps float32's accuracy under TF32, which rounds each operand to 11 bits and sums in float32.

Each operand is split into a high part that TF32 holds exactly, and the rest. The product of the two rests is below
float32's rounding, and the other three are summed by one wider layer.

    x @ w  ->  Concat(high(x), rest(x), high(x)) @ Concat(high(w), high(w), rest(w))
"""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, attribute, is_kind, is_op
from tf2onnx_ctpad.ir.patterns import P, match
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.shapes.traits import PRODUCTS, Kind

_SHIFT = np.float32(2**13)  # float32 has this many times TF32's resolution.
_LARGEST = float(np.finfo(np.float32).max)
_MOST_STORED = 1 << 21  # Larger weights are split when the model is loaded, so that the file does not triple.
_ORDERS = ((0, 1, 0), (0, 0, 1))  # For each operand, where its rest stands among its high parts.


def can_split(scope: Scope, node: NodeProto) -> bool:
    if not is_kind(node, *PRODUCTS, Kind.EINSUM) or len(node.input) < 2 or _summed_axes(scope, node) is None:
        return False
    is_float = TensorProto.FLOAT in map(scope.dtype, node.input[:2])
    return is_float and not any(_whole(Value(scope, name)) for name in node.input[:2])


def _summed_axes(scope: Scope, node: NodeProto) -> tuple[int, int] | None:
    """Return an axis that the product sums over, in each of its operands."""
    if is_kind(node, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION):
        has_known_groups = attribute(node, "group", 1) == 1 or all((scope.shape(node.input[1]) or [None])[:2])
        return (1, int(is_op(node, "Conv"))) if has_known_groups else None
    if is_op(node, "Gemm"):
        return 1 - attribute(node, "transA", 0), attribute(node, "transB", 0)
    if is_op(node, "Einsum"):
        terms, arrow, result = attribute(node, "equation").decode().replace(" ", "").partition("->")
        operands = terms.replace("...", ".").split(",")
        shared = [char for char in operands[0] if char.isalpha() and all(term.count(char) == 1 for term in operands)]
        summed = [char for char in shared if not arrow or char not in result]
        if len(operands) != 2 or not summed:
            return None
        left, right = (term.index(summed[0]) - len(term) * ("." in term[: term.index(summed[0])]) for term in operands)
        return left, right
    first, second = (len(scope.shape(name) or ()) for name in node.input[:2])
    return first - 1, 0 if second == 1 else second - 2


def _grouped_order(scope: Scope, node: NodeProto, weights: str) -> Array | None:
    """Return the order of the tripled channels that keeps each group's together."""
    groups = attribute(node, "group", 1)
    if groups == 1:
        return None
    first, second, *_ = (size or 0 for size in scope.shape(weights) or ())
    channels = second * groups if is_op(node, "Conv") else first
    return np.arange(3 * channels).reshape(3, groups, -1).swapaxes(0, 1).ravel()


def split_operands(scope: Scope, node: NodeProto, build: Builder) -> None:
    order = _grouped_order(scope, node, node.input[1])
    operands = []
    for side, (name, axis) in enumerate(zip(node.input, _summed_axes(scope, node) or (), strict=False)):
        own_order = None if side and is_op(node, "Conv") else order  # A Conv's weights hold one group's channels.
        is_small = scope.is_stored(name) and math.prod(size or 0 for size in scope.shape(name) or ()) <= _MOST_STORED
        if is_small and (value := scope.constant(name)) is not None:
            high = (value * _SHIFT + value) - value * _SHIFT
            rest = value - high + np.float32(0)  # Joining loses the sign of a zero, and a second split must be alike.
            tripled = np.concatenate([(high, rest)[part] for part in _ORDERS[side]], axis)
            operands.append(build.constant(tripled if own_order is None else tripled.take(own_order, axis), "weights"))
        else:
            parts = _parts(build, name)
            operands.append(build.op("Concat", *(parts[part] for part in _ORDERS[side]), axis=axis))
            if own_order is not None:
                operands[-1] = build.op("Gather", operands[-1], build.integers(own_order), axis=axis)
    build.like(node, [*operands, *node.input[2:]], name=scope.name_of(node))


def _parts(build: Builder, value: str) -> tuple[str, str]:
    """Adding a far larger number rounds the low bits away.

    The factor is a power of two, so a fused multiply-add gives the same. The Min keeps a compiler from cancelling.
    """
    larger = build.op("Mul", value, build.constant(np.array(_SHIFT)))
    high = build.op("Sub", build.op("Min", build.op("Add", larger, value), build.number(_LARGEST)), larger)
    return high, build.op("Sub", value, high)


_LARGER = P.Mul("x", P.scalar("factor"))
_HIGH = P.Sub(P.Min(P.Add(_LARGER, "x"), P.scalar("limit")), _LARGER)


def _whole(value: Value) -> Value | None:
    """Return the value that this holds the three parts of, if it does."""
    found = match(P.Gather(P.Concat.named("joined")).optional(), value)
    parts = found["joined"].inputs if found else []
    if len(parts) != 3 or parts.count(parts[0]) != 2 or not (high := match(_HIGH, parts[0])):
        return None
    rest = match(P.Sub("x", "high"), parts[1] if parts[0] == parts[2] else parts[2])
    are_ours = (high["factor"].scalar, high["limit"].scalar) == (_SHIFT, _LARGEST)
    return high["x"] if are_ours and rest == {"x": high["x"], "high": parts[0]} else None


@rule(P[(*PRODUCTS, Kind.EINSUM)]("first", "second"))
def join_operands(op: Ops, node: Node, first: Value, second: Value) -> str | None:
    """Take the split back, if `split_operands` would make just these operands of the result."""
    wholes: list[str | None] = [_whole(first), _whole(second)]
    axes = _summed_axes(node.scope, node.proto) if any(wholes) else None
    for side, axis in enumerate(axes or ()):
        if wholes[side] is None and (value := _joined_constant(node.scope, node.proto, side, axis)) is not None:
            wholes[side] = op.constant(value, "joined")
    return op.like(node.proto, [*filter(None, wholes), *node.inputs[2:]]) if axes and all(wholes) else None


def _joined_constant(scope: Scope, node: NodeProto, side: int, axis: int) -> Array | None:
    tripled = scope.constant(node.input[side])
    groups = 1 if side and is_op(node, "Conv") else attribute(node, "group", 1)
    if tripled is None or tripled.shape[axis] % (3 * groups):
        return None
    moved = np.moveaxis(tripled, axis, 0)
    parts = moved.reshape(groups, 3, -1, *moved.shape[1:]).swapaxes(0, 1).reshape(3, -1, *moved.shape[1:])
    high, rest, other_high = (parts[0], parts[2], parts[1]) if side else parts
    return np.moveaxis(high + rest, 0, axis) if np.array_equal(high, other_high) else None
