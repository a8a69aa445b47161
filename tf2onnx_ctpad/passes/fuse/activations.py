"""Merging the nodes of a piecewise linear activation, in any spelling, into the op that ONNX has for it.

    Relu(x) - alpha * Relu(-x)  ->  PRelu(x, alpha)
    x * Clip(x + 3, 0, 6) / 6   ->  x * HardSigmoid(x, alpha=1/6, beta=0.5)

Each tensor is described as a function of an earlier one, by a rule for each op.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.nodes import Array, attribute, is_op, optional_input
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, require, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node

_DEPTH = 6  # No spelling has more ops in a row.
_TOLERANCE = 2e-7  # Float32 cannot hold a sixth exactly.
_LARGEST_OFFSET = 16  # Scaling before a larger one is taken off would round away digits that the source keeps.


@rule(P["Add", "Sub", "Mul", "Div", "Max", "Min", "Where", "Clip"], dtypes=[TensorProto.FLOAT])
def merge_activation(op: Ops, node: Node) -> str | None:
    frees_a_node = any(value.sole_user for value in node.inputs if not value.is_constant)
    return (_as_hard_sigmoid(op, node) or _as_prelu(op, node)) if frees_a_node else None


def _operands(scope: Scope, node: NodeProto) -> list[str]:
    return [name for name in node.input if name and not scope.is_stored(name)]


def _scalar(scope: Scope, name: str) -> float | None:
    value = scope.constant(name) if scope.is_stored(name) and set(scope.shape(name) or ()) <= {1} else None
    return None if value is None else float(value.item())


@dataclass(frozen=True)
class _Slopes:
    """The function that is `below * x` for negative x, and `above * x` for the others."""

    below: Array
    above: Array
    keeps_nan: bool = True  # Whether it gives NaN for NaN, as ONNX's activations do.


# These ops commute with a positive factor, so their values at -1 and 1 give both slopes.
_HOMOGENEOUS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Neg": np.negative,
    "Abs": np.abs,
    "Max": np.maximum,
    "Min": np.minimum,
    "Relu": lambda value: np.maximum(value, 0),
}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _as_prelu(op: Ops, end: Node) -> str | None:
    scope, last, result = end.scope, end.proto, end.output
    node: NodeProto | None = last
    for depth in range(_DEPTH):  # Every path back from the result leads to its source, so any one will do.
        if node is None or not is_op(node, "Mul", "Where", *_HOMOGENEOUS) or not _operands(scope, node):
            return None
        x = _operands(scope, node)[-1]
        is_whole = depth or len(set(_operands(scope, last))) > 1
        if is_whole and (slopes := _slopes(scope, result, x)) and (slopes.above == 1).all() and slopes.keeps_nan:
            break
        node = scope.producer(x)
    else:
        return None
    require(result.shape is not None and result.shape == scope.sizes.shape(x), "its slopes may widen its input")
    require(np.isfinite(slopes.below).all(), "a slope is not finite")
    if not slopes.below.any():
        return op.Relu(x)
    if np.ptp(slopes.below) == 0:
        return op.LeakyRelu(x, alpha=float(slopes.below.flat[0]))
    return op.PRelu(x, op.constant(slopes.below.astype(np.float32)))


def _slopes(scope: Scope, name: str, x: str, depth: int = _DEPTH) -> _Slopes | None:
    """Return the tensor as a function of `x` with one kink at 0, if it is one."""
    if name == x:
        return _Slopes(np.ones(()), np.ones(()))
    if _scalar(scope, name) == 0:
        return _Slopes(np.zeros(()), np.zeros(()), keeps_nan=False)
    node = scope.producer(name)
    if node is None or not depth:
        return None
    if is_op(node, "Mul"):
        for data, other in (node.input, node.input[::-1]):
            if (factor := scope.constant(other)) is not None and (inner := _slopes(scope, data, x, depth - 1)):
                return _Slopes(inner.below * factor, inner.above * factor, inner.keeps_nan)
    elif is_op(node, "Where"):
        is_for_positive = _tests_for_positive(scope, node.input[0], x)
        if_true, if_false = (_slopes(scope, operand, x, depth - 1) for operand in node.input[1:])
        if is_for_positive is not None and if_true and if_false:
            negative, positive = (if_false, if_true) if is_for_positive else (if_true, if_false)
            taken_by_nan = if_true if _holds_for_nan(scope, node.input[0]) else if_false
            return _Slopes(negative.below, positive.above, taken_by_nan.keeps_nan)
    elif is_op(node, *_HOMOGENEOUS) and len(node.input) == (1 if is_op(node, "Neg", "Abs", "Relu") else 2):
        known = [slopes for operand in node.input if (slopes := _slopes(scope, operand, x, depth - 1))]
        if len(known) == len(node.input):
            function = _HOMOGENEOUS[node.op_type]
            below, above = -function(*(-item.below for item in known)), function(*(item.above for item in known))
            return _Slopes(below, above, any(item.keeps_nan for item in known))
    return None


def _holds_for_nan(scope: Scope, condition: str) -> bool:
    node = scope.producer(condition)
    return node is not None and is_op(node, "Not") and not _holds_for_nan(scope, node.input[0])


def _tests_for_positive(scope: Scope, condition: str, x: str) -> bool | None:
    """Return whether the condition is `x > 0` or `x < 0`, with or without equality, or None if it is neither."""
    node = scope.producer(condition)
    if node is not None and is_op(node, "Not"):
        is_for_positive = _tests_for_positive(scope, node.input[0], x)
        return None if is_for_positive is None else not is_for_positive
    if node is None or not is_op(node, *_COMPARISONS) or x not in node.input:
        return None
    is_first = node.input[0] == x
    return is_first == node.op_type.startswith("Greater") if _scalar(scope, node.input[is_first]) == 0 else None


@dataclass(frozen=True)
class _Ramp:
    """The function `clip(slope * x + offset, low, high)`, times the tensor `factor` if there is one."""

    x: str
    slope: float = 1
    offset: float = 0
    low: float = -math.inf
    high: float = math.inf
    factor: str = ""

    def times(self, scale: float) -> _Ramp:
        low, high = sorted((self.low * scale, self.high * scale))
        return _Ramp(self.x, self.slope * scale, self.offset * scale, low, high, self.factor)

    def plus(self, shift: float) -> _Ramp:
        return _Ramp(self.x, self.slope, self.offset + shift, self.low + shift, self.high + shift)

    def clipped(self, low: float, high: float) -> _Ramp | None:
        low, high = max(low, self.low), min(high, self.high)
        return replace(self, low=low, high=high) if low < high else None


def _as_hard_sigmoid(op: Ops, end: Node) -> str | None:
    ramp = _ramp_of(end.scope, end.proto, _DEPTH)
    if ramp is None or max(abs(ramp.low), abs(ramp.high - 1)) > _TOLERANCE or (ramp.slope, ramp.offset) == (1, 0):
        return None
    shapes = [end.scope.shape(name) for name in (end.output, ramp.x, ramp.factor or ramp.x)]
    ranks = [len(shape) for shape in shapes if shape is not None]
    require(len(ranks) == 3 and ranks[0] == max(ranks[1:]), "one of its constants may add axes")
    require(abs(ramp.offset) <= _LARGEST_OFFSET, "a HardSigmoid would lose digits at this offset")
    gate = op.HardSigmoid(ramp.x, alpha=float(ramp.slope), beta=float(ramp.offset))
    return op.Mul(ramp.factor, gate) if ramp.factor else gate


def _ramp(scope: Scope, name: str, depth: int) -> _Ramp:
    node = scope.producer(name) if depth and scope.sole_consumer(name) else None
    return (node is not None and _ramp_of(scope, node, depth - 1)) or _Ramp(name)


def _ramp_of(scope: Scope, node: NodeProto, depth: int) -> _Ramp | None:
    operands = _operands(scope, node)
    if len(operands) == 2 and is_op(node, "Mul"):
        return _gated(scope, operands[0], operands[1], depth) or _gated(scope, operands[1], operands[0], depth)
    if len(operands) != 1 or not is_op(node, "Add", "Sub", "Mul", "Div", "Max", "Min", "Relu", "Clip"):
        return None
    ramp = _ramp(scope, operands[0], depth)
    if ramp.factor and not is_op(node, "Mul", "Div"):
        ramp = _Ramp(operands[0])
    if is_op(node, "Relu", "Clip"):
        return _clipped(scope, node, ramp)
    is_first = node.input[0] == operands[0]
    number = _scalar(scope, node.input[is_first]) if len(node.input) == 2 else None
    return _with_number(ramp, node.op_type, number, is_first) if number is not None and math.isfinite(number) else None


def _gated(scope: Scope, gate: str, factor: str, depth: int) -> _Ramp | None:
    ramp = _ramp(scope, gate, depth)
    if not math.isfinite(ramp.high - ramp.low) or ramp.factor:
        return None
    other = _ramp(scope, factor, depth)  # Grappler may have moved the division onto it.
    is_scaled = other == _Ramp(other.x, other.slope)
    return replace(ramp.times(other.slope), factor=other.x) if is_scaled else replace(ramp, factor=factor)


def _clipped(scope: Scope, node: NodeProto, ramp: _Ramp) -> _Ramp | None:
    if is_op(node, "Relu"):
        return ramp.clipped(0, math.inf)
    low, high = (
        _scalar(scope, node.input[index]) if optional_input(node, index) else attribute(node, name, default)
        for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return None if low is None or high is None else ramp.clipped(low, high)


def _with_number(ramp: _Ramp, op_type: str, number: float, is_first: bool) -> _Ramp | None:
    if op_type in ("Max", "Min"):
        return ramp.clipped(number, math.inf) if op_type == "Max" else ramp.clipped(-math.inf, number)
    if op_type in ("Add", "Sub"):
        sign = -1 if op_type == "Sub" else 1
        return ramp.plus(sign * number) if is_first else ramp.times(sign).plus(number)
    if not number or (op_type == "Div" and not is_first):
        return None
    return ramp.times(1 / number if op_type == "Div" else number)
