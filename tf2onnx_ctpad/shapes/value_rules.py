"""The values of the small tensors that hold sizes, by the kind of op. Each is a NumPy array of `Size` objects."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from tf2onnx_ctpad.shapes.expressions import (
    ONE,
    ZERO,
    Size,
    divide_toward_zero,
    is_at_most,
    maximum,
    minimum,
    product_of,
)
from tf2onnx_ctpad.shapes.operation import Array, Operation, Span, Unproved, constant
from tf2onnx_ctpad.shapes.shape_rules import permutation, split_sizes
from tf2onnx_ctpad.shapes.traits import RESHAPING, Kind

EXACT_ON_FLOATS = ("Identity", "Cast", "Add", "Sub", "Mul", "Neg", "Max", "Min", "Where")  # These keep numbers whole.


def result_values(op: Operation) -> Sequence[Any]:
    """Return the values of the op's first results. Their shapes are known by then."""
    kind = op.traits.kind
    if kind in _FOR_EACH_RESULT:
        return _FOR_EACH_RESULT[kind](op)
    return [_FOR_FIRST_RESULT[kind](op)] if kind in _FOR_FIRST_RESULT else []


def _result_shape(op: Operation) -> list[int]:
    shape = op.sizes.shape(op.outputs[0])
    if shape is None:
        raise Unproved
    return list(map(constant, shape))


def _less(left: Size, right: Size) -> Size:
    """Booleans are 0 and 1."""
    if is_at_most(left + 1, right) or is_at_most(left, right - 1):
        return ONE
    if is_at_most(right, left):
        return ZERO
    raise Unproved


def _equal(left: Size, right: Size) -> Size:
    if left == right:
        return ONE
    if _less(left, right) == ONE or _less(right, left) == ONE:
        return ZERO
    raise Unproved


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Identity": lambda value: value,
    "Cast": lambda value: value,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda value: value if value.is_never_negative else maximum(value, -value),
    "Div": divide_toward_zero,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Max": lambda *values: functools.reduce(maximum, values),
    "Min": lambda *values: functools.reduce(minimum, values),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda left, right: _less(right, left),
    "LessOrEqual": lambda left, right: ONE - _less(right, left),
    "GreaterOrEqual": lambda left, right: ONE - _less(left, right),
    "And": minimum,
    "Or": maximum,
    "Not": lambda value: ONE - value,
    "Where": lambda condition, if_true, if_false: if_true if constant(condition) else if_false,
}
_REDUCTIONS: dict[str, Callable[[Array], Size]] = {
    "ReduceProd": product_of,
    "ReduceSum": lambda sizes: sum(sizes, ZERO),
}


def _elementwise(op: Operation) -> Any:
    if op.function not in _FUNCTIONS:
        raise Unproved
    operands = [op.array(index) for index in range(len(op.inputs))]
    return np.frompyfunc(_FUNCTIONS[op.function], len(operands), 1)(*operands)


def _reduction(op: Operation) -> Array:
    if op.function not in _REDUCTIONS or op.array().ndim != 1 or op.axes() == []:
        raise Unproved
    return np.full(_result_shape(op), _REDUCTIONS[op.function](op.array()), object)


def _slice(op: Operation) -> Any:
    def as_python(index: Span | Size | None) -> slice | int | None:
        if isinstance(index, Span):
            return index.as_slice()
        return None if index is None else constant(index)

    return op.array()[tuple(map(as_python, op.indices()))]


def _split(op: Operation) -> Sequence[Array]:
    array = op.array(op.data)
    sizes = split_sizes(op)
    if None in sizes:
        raise Unproved
    return np.split(array, np.cumsum([constant(size) for size in sizes if size])[:-1], op.axis())


def _filled(op: Operation) -> Array:
    """PyTorch builds each Pad's widths from such zeros."""
    tensor, shape = op.attribute("value", None), _result_shape(op)
    if op.type != "ConstantOfShape" or tensor is None or tensor.data_type != TensorProto.INT64 or math.prod(shape) > 64:
        raise Unproved
    return np.full(shape, Size(int(numpy_helper.to_array(tensor).item())), object)


def _shapes(op: Operation) -> Sequence[list[Size]]:
    part = slice(op.attribute("start", None), op.attribute("end", None))
    return [op.shape(index)[part] for index in range(len(op.inputs))]


_FOR_FIRST_RESULT: dict[Kind, Callable[[Operation], Any]] = {
    **dict.fromkeys(RESHAPING, lambda op: op.array().reshape(_result_shape(op))),
    Kind.ELEMENTWISE: _elementwise,
    Kind.REDUCTION: _reduction,
    Kind.TRANSPOSE: lambda op: op.array().transpose(permutation(op)),
    Kind.CONCAT: lambda op: np.concatenate(list(map(op.array, op.concatenated())), op.axis()),
    Kind.STACK: lambda op: np.stack([op.array(index) for index in range(len(op.inputs))], op.axis()),
    Kind.SLICE: _slice,
    Kind.FILL: _filled,
    Kind.GATHER: lambda op: np.take(op.array(), np.array(op.integers(1), int).reshape(op.array(1).shape), op.axis()),
    Kind.SIZE: lambda op: product_of(op.shape()),
}
_FOR_EACH_RESULT: dict[Kind, Callable[[Operation], Sequence[Any]]] = {
    Kind.SHAPE: _shapes,
    Kind.SPLIT: _split,
    Kind.UNSTACK: lambda op: list(np.moveaxis(op.array(), op.axis(), 0)),
}
