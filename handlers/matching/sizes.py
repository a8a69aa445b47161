"""Proving what a size is, by evaluating TensorFlow's shape arithmetic on symbols."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.symbolic.expressions import AxisSize, Linear, product_of
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.matching import shape_rules

_MAX_ELEMENTS = 16
_MAX_DEPTH = 100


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
        self._shapes: dict[str, list[Linear] | None] = {}

    def dimension(self, tensor: str, axis: int) -> Linear:
        shape = self.shape(tensor)
        return shape[axis] if shape is not None and axis < len(shape) else Linear.unknown(AxisSize(tensor, axis))

    def shape(self, tensor: str, depth: int = 0) -> list[Linear] | None:
        """Each size is named after the earliest tensor that is sure to share it. None if the rank is unknown."""
        if tensor not in self._shapes:
            declared = self._graph.get_shape(tensor)
            is_static = declared is not None and min(declared, default=0) >= 0
            derived = None if is_static or depth > _MAX_DEPTH else self._derived_shape(tensor, depth + 1)
            if declared is None and derived is not None:
                declared = [-1] * len(derived)
            if derived is None or len(derived) != len(declared):
                derived = [None] * len(declared or ())
            sizes = [
                Linear(int(size)) if size >= 0 else proved or Linear.unknown(AxisSize(tensor, axis))
                for axis, (size, proved) in enumerate(zip(declared or (), derived, strict=True))
            ]
            self._shapes[tensor] = None if declared is None else sizes
        return self._shapes[tensor]

    def _derived_shape(self, tensor: str, depth: int) -> shape_rules.Sizes | None:
        node = self._graph.get_node_by_output(tensor)
        if node is None or tensor != node.output[0]:
            return None

        def shape(index: int) -> list[Linear]:
            sizes = self.shape(node.input[index], depth)
            if sizes is None:
                raise _Unproved
            return list(sizes)

        operands = shape_rules.Operands(
            shape,
            lambda index: list(self._operand(node.input[index], depth).ravel()),
            lambda index: self._integers(node.input[index], depth),
        )
        try:
            return shape_rules.derive(node, operands)
        except (_Unproved, IndexError):
            return None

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

    def _whole_floats(self, tensor: str, depth: int) -> Any:
        """Sizes that were cast to float32 and multiplied by whole numbers, which is exact up to 2^24."""
        node = self._graph.get_node_by_output(tensor)
        if node is None or depth > _MAX_DEPTH:
            raise _Unproved
        if node.is_const() and (value := node.get_tensor_value(as_list=False)).size <= _MAX_ELEMENTS:
            if (value != value.round()).any() or not (np.abs(value) < 2**24).all():
                raise _Unproved
            return np.array([Linear(int(item)) for item in value.ravel()], object).reshape(value.shape)
        if node.type == "Mul":
            return self._whole_floats(node.input[0], depth + 1) * self._whole_floats(node.input[1], depth + 1)
        if node.type != "Cast" or not all(
            size.is_made_of_sizes for size in self._operand(node.input[0], depth).ravel()
        ):
            raise _Unproved
        return self._operand(node.input[0], depth)

    def _follow(self, tensor: str, depth: int) -> Any:
        graph = self._graph
        node = graph.get_node_by_output(tensor)
        if node is None or depth > _MAX_DEPTH or graph.get_dtype(tensor) not in (TensorProto.INT32, TensorProto.INT64):
            raise _Unproved
        if node.is_const() and (value := node.get_tensor_value(as_list=False)).size <= _MAX_ELEMENTS:
            return np.array([Linear(int(item)) for item in value.ravel()], object).reshape(value.shape)
        if node.type == "Cast" and graph.get_dtype(node.input[0]) == TensorProto.FLOAT:
            return self._whole_floats(node.input[0], depth)
        if node.type in ("Shape", "ShapeN"):
            sizes = self.shape(node.input[node.output.index(tensor)], depth)
            if sizes is None:
                raise _Unproved
            return sizes
        if node.type not in _OPERATIONS or (node.type in ("Reshape", "Slice") and node.need_skip()):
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


def combined(function: Callable[[int, int], int], left: Linear, right: Linear) -> Linear:
    """Compute `function` on constants. On unknowns it gives a new one, which is the same for the same operands."""
    if left.value is not None and right.value is not None and (right.value or function in (max, min)):
        return Linear(function(left.value, right.value))
    if function is operator.floordiv and right.value and left.is_multiple_of(right.value):
        return left.divided(right.value)
    return Linear.unknown((function, left, right))


def _opaque(function: Callable[[int, int], int]) -> Any:
    return lambda node, arrays, *_: np.frompyfunc(functools.partial(combined, function), 2, 1)(*arrays)


def _product(node: Node, arrays: list[Array], *_: Any) -> Any:
    if arrays[0].ndim != 1 or arrays[1].size != 1:
        raise _Unproved
    result = product_of(arrays[0])
    return [result] if node.get_attr_value("keep_dims", 0) else result


_OPERATIONS: dict[str, Any] = {
    **dict.fromkeys(("Identity", "StopGradient", "Cast"), lambda node, arrays, *_: arrays[0]),
    **dict.fromkeys(("Add", "AddV2"), lambda node, arrays, *_: arrays[0] + arrays[1]),
    "Sub": lambda node, arrays, *_: arrays[0] - arrays[1],
    "Neg": lambda node, arrays, *_: arrays[0] * Linear(-1),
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
