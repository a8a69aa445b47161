"""Following sizes through a graph, by evaluating its shapes and its size arithmetic on symbols."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, axis_size, element
from tf2onnx_ctpad.shapes.operation import Array, Operation, Sizes, Unproved
from tf2onnx_ctpad.shapes.shape_rules import result_shapes
from tf2onnx_ctpad.shapes.traits import Kind
from tf2onnx_ctpad.shapes.value_rules import EXACT_ON_FLOATS, result_values

MOST_VALUES = 20  # No tensor of sizes or pads has more elements.
_LONGEST_EXPRESSION = 1000  # A longer one, in characters, becomes a new symbol. That keeps the work linear.
_LARGEST_FACTOR = 2**24  # A larger one suggests arithmetic that is meant to overflow, as in a hash.
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# The types whose values are followed, and the range that each holds exactly.
_RANGES: dict[int, range] = {
    TensorProto.INT32: range(-(2**31), 2**31),
    TensorProto.INT64: range(-(2**63), 2**63),
    TensorProto.FLOAT: range(-(2**24), 2**24),
    TensorProto.BOOL: range(2),
}


class SymbolicSizes(ABC):
    """The shapes of a graph's tensors, and the values of those that hold sizes.

    A subclass reads one kind of graph. Whatever the rules cannot follow becomes a new symbol, so every answer is
    right, and two answers are equal only if that is proved. Answers are cached: make a new engine after an edit.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, list[Size] | None] = {}
        self._values: dict[str, Array | None] = {}

    @abstractmethod
    def producer(self, tensor: str) -> Operation | None: ...

    @abstractmethod
    def declared_shape(self, tensor: str) -> Sequence[int | None] | None:
        """Return the shape that the graph's own inference gives. Its fixed sizes are trusted."""

    @abstractmethod
    def dtype(self, tensor: str) -> int | None:
        """Return the tensor's type as a `TensorProto.DataType`."""

    @abstractmethod
    def constant(self, tensor: str) -> Array | None: ...

    def assume(self, tensor: str, shape: Sequence[Size]) -> None:
        """Give one of the graph's inputs these sizes. This must come before any question."""
        self._shapes[tensor] = list(shape)
        self._record_values(tensor, None)

    def shape(self, tensor: str) -> list[Size] | None:
        """Return the tensor's sizes, or None if its rank is unknown."""
        self._follow(tensor)
        return self._shapes[tensor]

    def dimension(self, tensor: str, axis: int) -> Size:
        shape = self.shape(tensor)
        return shape[axis] if shape is not None and axis < len(shape) else axis_size(tensor, axis)

    def values(self, tensor: str) -> Array | None:
        """Return a small tensor as an array of `Size`, or None if its values are not followed."""
        self._follow(tensor)
        return self._values[tensor]

    def scalar(self, tensor: str) -> Size | None:
        """Return the value of a tensor that has one element, if it is followed."""
        values = self.values(tensor)
        return None if values is None or values.size != 1 else values.item()

    def integers(self, tensor: str) -> list[int] | None:
        """Return a small tensor's flat values, if all of them are proved to be constant."""
        values = self.values(tensor)
        numbers = [] if values is None else [size.value for size in values.ravel()]
        return None if values is None or None in numbers else numbers

    def _follow(self, tensor: str) -> None:
        """Evaluate what `tensor` depends on, inputs first. A deep network would overflow a recursion."""
        pending: list[tuple[str, Operation | None]] = [(tensor, None)]
        while pending:
            name, op = pending.pop()
            if name in self._shapes:
                continue
            if op is not None:
                self._evaluate(op)
            elif (op := self._needed_producer(name)) is not None:
                pending += [(name, op), *((source, None) for source in op.inputs if source)]
            else:
                self._record_shape(name, None)
                self._record_values(name, self._constant_values(name))

    def _needed_producer(self, tensor: str) -> Operation | None:
        """Return the tensor's op, unless its rules could add nothing to the declared shape."""
        declared = self.declared_shape(tensor)
        if declared is not None and None not in declared and not self._is_followed(tensor, declared):
            return None
        op = self.producer(tensor)
        return op if op is not None and (op.own_rule or op.traits.kind is not Kind.OTHER) else None

    def _is_followed(self, tensor: str, shape: Sequence[int | None] | None) -> bool:
        if shape is None or None in shape:
            return False
        return math.prod(size or 0 for size in shape) <= MOST_VALUES and self.dtype(tensor) in _RANGES

    def _evaluate(self, op: Operation) -> None:
        shapes = dict(zip(op.outputs, _results_of(result_shapes, op), strict=False))
        for name in op.outputs:
            self._record_shape(name, shapes.get(name))
        types = {self.dtype(name) for name in op.outputs}
        is_inexact = op.traits.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) and op.function not in EXACT_ON_FLOATS
        is_followed = types <= _RANGES.keys() and not (TensorProto.FLOAT in types and is_inexact)
        values = dict(zip(op.outputs, _results_of(result_values, op), strict=False)) if is_followed else {}
        for name in op.outputs:
            self._record_values(name, np.asarray(values[name], object) if name in values else None)

    def _constant_values(self, tensor: str) -> Array | None:
        value = self.constant(tensor) if self._is_followed(tensor, self.declared_shape(tensor)) else None
        if value is None or value.dtype.kind not in "fib" or not np.isfinite(value).all():
            return None
        if value.dtype.kind == "f" and ((value % 1 != 0) | (np.signbit(value) & (value == 0))).any():
            return None
        return np.array([Size(int(number)) for number in value.ravel()], object).reshape(value.shape)

    def _record_shape(self, tensor: str, derived: Sizes | None) -> None:
        declared = self.declared_shape(tensor)
        if declared is None and derived is None:
            self._shapes[tensor] = None
            return
        declared = [None] * len(derived or ()) if declared is None else declared
        if derived is None or len(derived) != len(declared):
            derived = [None] * len(declared)
        sizes = []
        for axis, (fixed, size) in enumerate(zip(declared, derived, strict=True)):
            if fixed is not None:
                size = Size(int(fixed))
            elif size is None or not _is_manageable(size) or (size.value or 0) < 0:
                size = axis_size(tensor, axis)
            sizes.append(size.as_length())
        self._shapes[tensor] = sizes

    def _record_values(self, tensor: str, values: Array | None) -> None:
        dtype = self.dtype(tensor) or 0
        if values is not None and values.size <= MOST_VALUES and all(_fits(size, dtype) for size in values.ravel()):
            self._shapes[tensor] = [Size(length) for length in values.shape]
            self._values[tensor] = values
            return
        sizes = self._shapes[tensor]
        shape = None if sizes is None else [size.value for size in sizes]
        self._values[tensor] = None
        if dtype in _INTEGERS and self._is_followed(tensor, shape):
            fixed = [length or 0 for length in shape or ()]
            symbols = [element(tensor, index) for index in range(math.prod(fixed))]
            self._values[tensor] = np.array(symbols, object).reshape(fixed)


def _results_of(rule: Callable[[Operation], Sequence[Any]], op: Operation) -> Sequence[Any]:
    """A malformed node proves nothing. The runtime will say what is wrong with it, if it is ever reached."""
    try:
        return rule(op)
    except (Unproved, IndexError, ValueError, TypeError, ZeroDivisionError, StopIteration, OverflowError):
        return ()


def _is_manageable(size: Size) -> bool:
    if not size.terms:
        return True
    if len(str(size)) > _LONGEST_EXPRESSION or abs(size.constant) >= 2**32:
        return False
    inner = (operand for unknown in size.unknowns for operand in unknown.operands)
    return all(abs(count) < _LARGEST_FACTOR for _, count in size.terms) and all(map(_is_manageable, inner))


def _fits(size: Size, dtype: int) -> bool:
    """Return whether a tensor of `dtype` holds `size` exactly, given that sizes themselves fit any of these types."""
    if dtype == TensorProto.BOOL:
        return size in (ZERO, ONE)
    if dtype not in _RANGES:
        return False
    if dtype == TensorProto.FLOAT and not size.terms:
        return abs(size.constant) < 2**63 and int(np.float32(size.constant)) == size.constant
    if dtype == TensorProto.FLOAT and (not size.is_from_shapes or any(len(factors) > 1 for factors, _ in size.terms)):
        return False  # Such a number may have more digits than float32.
    numbers = (size.constant, *(count for _, count in size.terms))
    is_in_range = all((abs(number) if size.terms else number) in _RANGES[dtype] for number in numbers)
    return is_in_range and _is_manageable(size)
