"""Expressing a tensor in terms of another one, and of that one's mean and variance.

Each Keras, TFLite and hand-written layer spells a normalisation in its own way. Multiplied out, they are all the same
polynomial, so we compute that and need no list of spellings.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.expressions import ONE, Size, product_of
from tf2onnx_ctpad.shapes.operation import Unproved
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, is_reshaping

_ROUNDING = 1e-6  # Constants may be this far off after an optimiser has folded them in float32.
_MAX_DEPTH = 40


class Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    mean_square: int = 0
    deviation: int = 0  # This is the square root of the variance plus epsilon.
    elements: int = 0  # This is the number of elements under the mean, where that is dynamic.

    def times(self, other: Powers) -> Powers:
        return Powers(*(left + right for left, right in zip(self, other, strict=True)))


Polynomial = dict[Powers, Array]  # The coefficients broadcast against x.
_CONSTANT = Powers()
_VARIANCE = {Powers(mean_square=1): np.array(1.0), Powers(mean=2): np.array(-1.0)}


def _number(value: float | Array, powers: Powers = _CONSTANT) -> Polynomial:
    array = np.asarray(value, np.float64)
    if not array.size or not np.isfinite(array).all():
        raise Unproved
    is_uniform = (array == array.flat[0]).all()
    return {powers: np.array(array.flat[0]) if is_uniform else array} if array.any() else {}


def _plus(left: Polynomial, right: Polynomial) -> Polynomial:
    result = dict(left)
    for powers, addend in right.items():
        total = result.pop(powers, 0) + addend
        if (np.abs(total) > _ROUNDING * np.abs(addend)).any():
            result[powers] = total
    return result


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (powers, factor), (other_powers, other_factor) in itertools.product(left.items(), right.items()):
        result = _plus(result, {powers.times(other_powers): factor * other_factor})
    return result


def _minus(left: Polynomial, right: Polynomial) -> Polynomial:
    return _plus(left, _times(right, _number(-1)))


def _squared(value: Polynomial) -> Polynomial:
    return _times(value, value)


def _inverse(value: Polynomial) -> Polynomial:
    """Return 1 / value, if that value cannot be zero."""
    if len(value) != 1:
        raise Unproved
    ((powers, factor),) = value.items()
    if powers.x or powers.mean or powers.mean_square or not factor.all():
        raise Unproved
    return {Powers(*(-power for power in powers)): 1 / factor}


def _mean(value: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for powers, factor in value.items():
        if factor.ndim or powers.x > 2:
            raise Unproved
        averaged = Powers(x=-powers.x, mean=int(powers.x == 1), mean_square=int(powers.x == 2))
        result = _plus(result, {powers.times(averaged): factor})
    return result


def _at_least(left: Polynomial, right: Polynomial) -> Polynomial:
    """Follow max(variance, 0), which changes nothing since only rounding makes a variance negative."""
    if (left and right) or _minus(left or right, _VARIANCE):
        raise Unproved
    return _VARIANCE


_ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    **dict.fromkeys(("Add", "AddV2"), _plus),
    **dict.fromkeys(("RealDiv", "DivNoNan"), lambda left, right: _times(left, _inverse(right))),
    "Sub": _minus,
    "Mul": _times,
    "Neg": lambda value: _minus({}, value),
    "Square": _squared,
    "SquaredDifference": lambda left, right: _squared(_minus(left, right)),
    "Reciprocal": _inverse,
    "Maximum": _at_least,
    "Relu": lambda value: _at_least(value, {}),
}
ROOTS = {"Sqrt": 1, "Rsqrt": -1}
FOLLOWED = {*_ARITHMETIC, *ROOTS, "Pow", "Mean", "Sum"}


class Moments:
    """It follows the tensors that are computed from `x`, and from its mean and variance over `axes`."""

    def __init__(self, context: Context, x: str, axes: set[int]) -> None:
        self.epsilon: float | None = None
        self._context = context
        self._sizes = context.sizes
        self._axes = axes
        self._shape = context.sizes.shape(x) or []
        self._reduced = [ONE if axis in axes else size for axis, size in enumerate(self._shape)]
        self._count = product_of(self._shape[axis] for axis in axes)
        self._known: dict[str, Polynomial | None] = {x: _number(1, Powers(x=1))}

    def value(self, tensor: str, depth: int = 0) -> Polynomial | None:
        if tensor not in self._known:
            try:
                self._known[tensor] = self._follow(tensor, depth + 1)
            except (Unproved, ValueError):
                self._known[tensor] = None
        return self._known[tensor]

    def as_normalised(self, tensor: str) -> tuple[Array, Array] | None:
        """Return the scale and the shift, if `tensor` is (x - mean) / deviation * scale + shift."""
        value = self.value(tensor) or {}
        scale = value.get(Powers(x=1, deviation=-1))
        shift = value.get(_CONSTANT, np.array(0.0))
        if scale is None or self._sizes.shape(tensor) != self._shape:
            return None
        wanted = {Powers(x=1, deviation=-1): scale, Powers(mean=1, deviation=-1): -scale, _CONSTANT: shift}
        return None if _minus(value, wanted) else (scale, shift)

    def _operand(self, tensor: str, depth: int) -> Polynomial:
        value = self.value(tensor, depth)
        if value is None:
            raise Unproved
        return value

    def _follow(self, tensor: str, depth: int) -> Polynomial:
        node = self._context.node(tensor)
        if (constant := self._context.float_constant(tensor)) is not None:
            return _number(constant)
        if node is None or depth > _MAX_DEPTH:
            raise Unproved
        if node.type in ("OnesLike", "ZerosLike"):
            return _number(node.type == "OnesLike")
        if node.type == "Cast" and self._is_count(node.input[0]):
            return self._elements()
        if node.type in ("Fill", "BroadcastTo") or is_reshaping(node):
            return self._rearranged(node, self._operand(node.input[node.type == "Fill"], depth))
        if node.type in ("Mean", "Sum"):
            return self._reduction(node, self._operand(node.input[0], depth))
        if node.type not in FOLLOWED:
            raise Unproved
        operands = [self._operand(name, depth) for name in node.input]
        self._require_aligned(node, operands)
        if node.type in _ARITHMETIC:
            return _ARITHMETIC[node.type](*operands)
        if node.type in ROOTS:
            return self._root(operands[0], ROOTS[node.type])
        if not _minus(operands[1], _number(2)):
            return _squared(operands[0])
        return self._root(operands[0], next((n for n in (1, -1) if not _minus(operands[1], _number(n / 2))), 0))

    def _is_count(self, tensor: str) -> bool:
        values = self._sizes.values(tensor)
        return values is not None and list(values.ravel()) == [self._count]

    def _elements(self) -> Polynomial:
        return _number(1, Powers(elements=1)) if self._count.value is None else _number(self._count.value)

    def _rearranged(self, node: Node, value: Polynomial) -> Polynomial:
        """Follow a reshape of statistics. Whether their new shape fits x is checked where they meet x."""
        if node.type in ("Identity", "StopGradient"):
            return value
        is_plain = not any(powers.x or factor.ndim for powers, factor in value.items())
        if not is_plain or (node.type in ("Fill", "BroadcastTo") and set(value) - {_CONSTANT}):
            raise Unproved
        return value

    def _reduction(self, node: Node, value: Polynomial) -> Polynomial:
        axes = reduced_axes(self._context, node)
        if (
            axes != self._axes
            or self._sizes.shape(node.input[0]) != self._shape
            or not self._fits(node.input[0], value)
        ):
            raise Unproved
        return _mean(value) if node.type == "Mean" else _times(_mean(value), self._elements())

    def _fits(self, tensor: str, value: Polynomial) -> bool:
        """Return whether each element lines up with the elements of x that it belongs to."""
        shape = self._sizes.shape(tensor)
        if shape is None or len(shape) > len(self._shape):
            return False
        shape = [ONE] * (len(self._shape) - len(shape)) + shape
        has_statistics = any(powers.mean or powers.mean_square or powers.deviation for powers in value)
        least = self._reduced if has_statistics else [ONE] * len(shape)
        return all(size in allowed for size, *allowed in zip(shape, self._shape, least, strict=True))

    def _require_aligned(self, node: Node, operands: list[Polynomial]) -> None:
        """Raise unless the operands line up. Statistics without their axes may still meet a scalar or each other."""
        if all(map(self._fits, node.input, operands)):
            return
        shapes = [self._sizes.shape(name) for name in node.input]
        others = [shape for shape in shapes if shape != []]
        is_plain = not any(powers.x or factor.ndim for value in operands for powers, factor in value.items())
        if not is_plain or any(shape is None or shape != others[0] or self._is_enlarged(shape) for shape in others):
            raise Unproved

    def _is_enlarged(self, shape: list[Size]) -> bool:
        return product_of(shape) != product_of(self._reduced)

    def _root(self, value: Polynomial, power: int) -> Polynomial:
        rest = _minus(value, _VARIANCE)
        epsilon = rest.pop(_CONSTANT, np.array(0.0))
        if not power or rest or epsilon.ndim or epsilon <= 0 or self.epsilon not in (None, float(epsilon)):
            raise Unproved
        self.epsilon = float(epsilon)
        return _number(1, Powers(deviation=power))


def reduced_axes(context: Context, node: Node) -> set[int] | None:
    shape, axes = context.sizes.shape(node.input[0]), context.sizes.integers(node.input[1])
    return {axis % len(shape) for axis in axes} if shape and axes else None
