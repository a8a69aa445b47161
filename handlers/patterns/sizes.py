"""Proving what a size is, by evaluating TensorFlow's shape arithmetic on symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad_handlers import Graph, Node

_MAX_ELEMENTS = 16
_MAX_DEPTH = 100
_KEEPS_SHAPE = {
    *("Identity", "StopGradient", "Cast", "BiasAdd", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh"),
    *("QuantizeLinear", "DequantizeLinear", "TFL_QUANTIZE", "TFL_DEQUANTIZE", "FakeQuantWithMinMaxVars"),
    "FakeQuantWithMinMaxArgs",
}


@dataclass(frozen=True)
class Linear:
    """A constant plus whole multiples of unknowns."""

    constant: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def unknown(key: Hashable) -> Linear:
        return Linear(0, frozenset({(key, 1)}))

    @property
    def value(self) -> int | None:
        return None if self.terms else self.constant

    def times(self, factor: int) -> Linear:
        return Linear(self.constant * factor, frozenset((key, n * factor) for key, n in self.terms if factor))

    def is_multiple_of(self, divisor: int) -> bool:
        return all(number % divisor == 0 for number in (self.constant, *(count for _, count in self.terms)))

    def divided(self, divisor: int) -> Linear:
        return Linear(self.constant // divisor, frozenset((key, count // divisor) for key, count in self.terms))

    def __add__(self, other: Linear) -> Linear:
        total = dict(self.terms)
        for key, count in other.terms:
            total[key] = total.get(key, 0) + count
        return Linear(self.constant + other.constant, frozenset(term for term in total.items() if term[1]))

    def __sub__(self, other: Linear) -> Linear:
        return self + other.times(-1)

    def __mul__(self, other: Linear) -> Linear:
        if self.terms and other.terms:
            return Linear.unknown(frozenset({self, other}))
        return other.times(self.constant) if other.terms else self.times(other.constant)


class _Unproved(Exception):
    """This node's result is not something that we can follow."""


def static_size(graph: Graph, tensor: str, axis: int) -> int | None:
    shape = graph.get_shape(tensor)
    return int(shape[axis]) if shape is not None and -len(shape) <= axis < len(shape) and shape[axis] >= 0 else None


class SymbolicSizes:
    """Evaluates small integer tensors to arrays of `Linear`. What it cannot follow becomes a new unknown."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[str, Array | None] = {}

    def dimension(self, tensor: str, axis: int) -> Linear:
        """One size of `tensor`, named after the earliest tensor that is sure to share it."""
        while (size := static_size(self._graph, tensor, axis)) is None:
            node = self._graph.get_node_by_output(tensor)
            try:
                axis, tensor = self._input_axis(node, axis), node.input[0]
            except _Unproved:
                return Linear.unknown(("size", tensor, axis))
        return Linear(size)

    def _input_axis(self, node: Node, axis: int) -> int:
        if node is not None and node.type in _KEEPS_SHAPE:
            return axis
        rank = self._graph.get_rank(node.input[0]) if node is not None and node.input else None
        if rank and node.type == "Transpose":
            return int((node.get_attr_value("perm") or self._integers(node.input[1], 0))[axis] % rank)
        if rank and node.type == "ExpandDims" and axis != (added := self._integers(node.input[1], 0)[0] % (rank + 1)):
            return axis - int(axis > added)
        if rank and node.type == "Squeeze" and (removed := node.get_attr_value("squeeze_dims")):
            return int([index for index in range(rank) if index not in {item % rank for item in removed}][axis])
        raise _Unproved

    def evaluate(self, tensor: str, depth: int = 0) -> Array | None:
        """None if not even the number of elements is known."""
        if tensor not in self._known:
            try:
                self._known[tensor] = np.asarray(self._follow(tensor, depth + 1), object)
            except (_Unproved, IndexError, ValueError):
                shape = self._graph.get_shape(tensor)
                small = shape is not None and min(shape, default=0) >= 0 and math.prod(shape) <= _MAX_ELEMENTS
                unknowns = [Linear.unknown((tensor, index)) for index in range(math.prod(shape))] if small else None
                self._known[tensor] = None if unknowns is None else np.array(unknowns, object).reshape(shape)
        return self._known[tensor]

    def integers(self, tensor: str) -> list[int] | None:
        """Its values, if all of them are proved."""
        try:
            return self._integers(tensor, 0)
        except _Unproved:
            return None

    def _operand(self, tensor: str, depth: int) -> Array:
        value = self.evaluate(tensor, depth)
        if value is None:
            raise _Unproved
        return value

    def _integers(self, tensor: str, depth: int) -> list[int]:
        values = [item.value for item in self._operand(tensor, depth).ravel()]
        if None in values:
            raise _Unproved
        return values

    def _follow(self, tensor: str, depth: int) -> Any:
        graph = self._graph
        node = graph.get_node_by_output(tensor)
        if node is None or depth > _MAX_DEPTH or graph.get_dtype(tensor) not in (TensorProto.INT32, TensorProto.INT64):
            raise _Unproved
        if node.is_const() and (value := node.get_tensor_value(as_list=False)).size <= _MAX_ELEMENTS:
            return np.array([Linear(int(item)) for item in value.ravel()], object).reshape(value.shape)
        if node.type in ("Shape", "ShapeN"):
            measured = node.input[node.output.index(tensor)]
            if graph.get_rank(measured) is None:
                raise _Unproved
            return [self.dimension(measured, axis) for axis in range(graph.get_rank(measured))]
        if node.type not in _OPERATIONS or (node.type == "Reshape" and node.need_skip()):
            raise _Unproved
        arrays = [self._operand(name, depth) for name in node.input]
        return _OPERATIONS[node.type](node, arrays, lambda index: self._integers(node.input[index], depth), tensor)


def _strided_slice(node: Node, arrays: list[Array], integers: Any, _: str) -> Any:
    if node.get_attr_value("ellipsis_mask", 0) or node.get_attr_value("new_axis_mask", 0):
        raise _Unproved
    masks = [node.get_attr_value(f"{name}_mask", 0) for name in ("begin", "end", "shrink_axis")]
    index: list[int | slice] = []
    for axis, (begin, end, step) in enumerate(zip(integers(1), integers(2), integers(3), strict=True)):
        open_begin, open_end, shrink = (mask >> axis & 1 for mask in masks)
        index.append(begin if shrink else slice(None if open_begin else begin, None if open_end else end, step))
    return arrays[0][tuple(index)]


def _slice(_: Node, arrays: list[Array], integers: Any, __: str) -> Any:
    bounds = zip(integers(1), integers(2), strict=True)
    return arrays[0][tuple(slice(begin, None if size < 0 else begin + size) for begin, size in bounds)]


def _gather(node: Node, arrays: list[Array], integers: Any, _: str) -> Any:
    if arrays[0].ndim != 1:
        raise _Unproved
    return arrays[0][np.array(integers(1)).reshape(arrays[1].shape)]


def _unpack(node: Node, arrays: list[Array], _: Any, tensor: str) -> Any:
    return np.take(arrays[0], node.output.index(tensor), node.get_attr_value("axis", 0))


def _split(node: Node, arrays: list[Array], integers: Any, tensor: str) -> Any:
    if node.type == "Split":
        parts = np.split(arrays[1], len(node.output), integers(0)[0])
    elif min(integers(1)) >= 0:
        parts = np.split(arrays[0], np.cumsum(integers(1))[:-1], integers(2)[0])
    else:
        raise _Unproved
    return parts[node.output.index(tensor)]


def _opaque(function: Callable[[int, int], int]) -> Any:
    """An operation that is computed on constants. On unknowns it gives a new one, the same for the same operands."""

    def apply(left: Linear, right: Linear) -> Linear:
        if left.value is not None and right.value:
            return Linear(function(left.value, right.value))
        if function is operator.floordiv and right.value and left.is_multiple_of(right.value):
            return left.divided(right.value)
        return Linear.unknown((function, left, right))

    return lambda node, arrays, *_: np.frompyfunc(apply, 2, 1)(*arrays)


def _product(node: Node, arrays: list[Array], *_: Any) -> Any:
    if arrays[0].ndim != 1 or arrays[1].size != 1:
        raise _Unproved
    result = math.prod(arrays[0], start=Linear(1))
    return [result] if node.get_attr_value("keep_dims", 0) else result


_OPERATIONS: dict[str, Any] = {
    **dict.fromkeys(("Identity", "StopGradient", "Cast"), lambda node, arrays, *_: arrays[0]),
    **dict.fromkeys(("Add", "AddV2"), lambda node, arrays, *_: arrays[0] + arrays[1]),
    "Sub": lambda node, arrays, *_: arrays[0] - arrays[1],
    "Mul": lambda node, arrays, *_: arrays[0] * arrays[1],
    "FloorMod": _opaque(operator.mod),
    "FloorDiv": _opaque(operator.floordiv),
    "Maximum": _opaque(max),
    "Minimum": _opaque(min),
    "Prod": _product,
    "Transpose": lambda node, arrays, integers, _: arrays[0].transpose(node.get_attr_value("perm") or integers(1)),
    "Squeeze": lambda node, arrays, *_: arrays[0].squeeze(tuple(node.get_attr_value("squeeze_dims") or ()) or None),
    "Split": _split,
    "SplitV": _split,
    "Pack": lambda node, arrays, *_: np.stack(arrays, node.get_attr_value("axis", 0)),
    "ConcatV2": lambda node, arrays, integers, _: np.concatenate(arrays[:-1], integers(-1)[0]),
    "TFL_CONCATENATION": lambda node, arrays, *_: np.concatenate(arrays, node.get_attr_value("axis", 0)),
    "ExpandDims": lambda node, arrays, integers, _: np.expand_dims(arrays[0], integers(1)[0]),
    "Reshape": lambda node, arrays, integers, _: arrays[0].reshape(integers(1)),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "Unpack": _unpack,
}
