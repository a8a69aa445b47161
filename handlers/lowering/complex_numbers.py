"""Complex tensors as pairs of real ones, since no ONNX runtime computes with complex numbers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad_handlers.freezing import graph_defs, grappler, weight_placeholders
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights
from tf2onnx_ctpad_handlers.lowering import fourier
from tf2onnx_ctpad_handlers.lowering.framing import FrameFinder, Tensor

Pair = list[Tensor]  # This holds the real part, and the imaginary part unless that is zero.

_LONGEST_TRANSFORM = 1 << 13  # Its matrix then takes 270 MB.
_SOURCES = ("RFFT", "IRFFT", "Complex")
_ONLY_COMPLEX = ("ComplexAbs", "Real", "Imag", "Angle", "Conj")
_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum")
_NO_REAL_FORM = "cannot be converted on complex numbers. Compute it on tf.math.real and tf.math.imag"
# These treat both parts alike.
_LINEAR = {
    *("Identity", "StopGradient", "Reshape", "Transpose", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "GatherV2"),
    *("Pad", "MirrorPad", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Tile", "ReverseV2", "BroadcastTo"),
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "Select", "SelectV2", "ZerosLike", "EnsureShape"),
}


def _multiply(left: Pair, right: Pair, times: Callable[[Tensor, Tensor], Tensor] = tf.multiply) -> Pair:
    if len(left) == 1 or len(right) == 1:
        return [times(a, b) for a in left for b in right]
    real = times(left[0], right[0]) - times(left[1], right[1])
    return [real, times(left[0], right[1]) + times(left[1], right[0])]


def _conjugate(value: Pair) -> Pair:
    return [value[0], *(-part for part in value[1:])]


def _power(value: Pair) -> Tensor:
    return value[0] * value[0] + value[1] * value[1] if len(value) == 2 else value[0] * value[0]


def _divide(left: Pair, right: Pair) -> Pair:
    if len(right) == 1:
        return [part / right[0] for part in left]
    return _divide(_multiply(left, _conjugate(right)), [_power(right)])


def _divide_or_zero(left: Pair, right: Pair) -> Pair:
    is_zero = tf.equal(_power(right), 0)
    return [tf.where(is_zero, tf.zeros((), part.dtype), part) for part in _divide(left, right)]


def _both(value: Pair) -> Pair:
    return value if len(value) == 2 else [value[0], tf.zeros_like(value[0])]


def _exponential(value: Pair) -> Pair:
    real, imaginary = _both(value)
    return _multiply([tf.exp(real)], [tf.cos(imaginary), tf.sin(imaginary)])


_ARITHMETIC: dict[str, Callable[..., Pair]] = {
    "Mul": _multiply,
    "Square": lambda value: _multiply(value, value),
    "RealDiv": _divide,
    "DivNoNan": _divide_or_zero,
    "Sign": lambda value: _divide_or_zero(value, [tf.sqrt(_power(value))]),
    "Conj": _conjugate,
    "Exp": _exponential,
}
_TO_REAL: dict[str, Callable[[Pair, Any], Tensor]] = {
    "Real": lambda value, op: value[0],
    "Imag": lambda value, op: _both(value)[1],
    "ComplexAbs": lambda value, op: tf.sqrt(_power(value)),
    "Angle": lambda value, op: tf.atan2(_both(value)[1], value[0]),
    "Cast": lambda value, op: tf.cast(value[0], op.outputs[0].dtype),
    "Shape": lambda value, op: tf.shape(value[0], op.outputs[0].dtype),
    "Size": lambda value, op: tf.size(value[0], op.outputs[0].dtype),
}


def without_complex_numbers(
    graph_def: GraphDef, weights: Weights, io_tensors: list[str], ops_of_the_user: Collection[str]
) -> GraphDef:
    """Op(a + bi) becomes real ops on a and b, unless the user converts or keeps a complex op. `weights` is updated."""
    op_types = {node.op for node in graph_def.node}
    if op_types.isdisjoint(_SOURCES) or op_types & {*_SOURCES, *_ONLY_COMPLEX} & set(ops_of_the_user):
        return graph_def
    graph_def = _as_real_pairs(graph_def, weights, io_tensors)
    weight_placeholders.take_back(graph_def, weight_placeholders.set_constants_aside(graph_def), weights)
    return grappler.simplified(graph_def, weights, io_tensors)


def _as_real_pairs(graph_def: GraphDef, weights: Weights, io_tensors: Collection[str]) -> GraphDef:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        for name in io_tensors:
            if graph.get_tensor_by_name(name).dtype.is_complex:
                raise LayerError(
                    graph_defs.node_of(name),
                    "an input or output cannot be complex in ONNX. Take or return the real and imaginary parts",
                )
        constants = {
            name: value for name, value in weights.items() if f"{name}:0" not in io_tensors
        }  # State has values too.
        lowering = _Lowering(FrameFinder(graph, constants))
        for node in graph_defs.in_topological_order(graph_def):
            with tf.name_scope(f"{node.name}/real/"):
                lowering.visit(graph.get_operation_by_name(node.name))
    result = graph.as_graph_def()
    nodes = graph_defs.by_name(result)
    for name, tensor in lowering.replaced.items():
        graph_defs.become(nodes[graph_defs.node_of(name)], "Identity", [tensor.name], T=tensor.dtype.as_datatype_enum)
    result = graph_defs.pruned(result, io_tensors)
    for node in result.node:
        if node.name in lowering.obstacles:
            raise LayerError(node.name, f"this {node.op} {lowering.obstacles[node.name]}")
    return result


class _Lowering:
    def __init__(self, finder: FrameFinder) -> None:
        self.replaced: dict[str, Tensor] = {}  # Real tensors that are now computed without complex ones.
        self.obstacles: dict[str, str] = {}  # Nodes that cannot be lowered, and why.
        self._pairs: dict[str, Pair] = {}
        self._finder = finder

    def visit(self, op: Any) -> None:
        complex_inputs = [tensor for tensor in op.inputs if tensor.dtype.is_complex]
        if not op.outputs or any(tensor.name not in self._pairs for tensor in complex_inputs):
            return
        operands = [self._pairs[tensor.name] for tensor in complex_inputs]
        if op.type in ("RFFT", "IRFFT") and not _transform_length(op):
            self.obstacles[op.name] = f"needs a fixed length of at most {_LONGEST_TRANSFORM}. Pin the input's shape"
        elif op.outputs[0].dtype.is_complex:
            for tensor, pair in zip(op.outputs, self._complex_results(op, operands), strict=False):
                self._pairs[tensor.name] = pair
            if operands and op.outputs[0].name not in self._pairs:
                self.obstacles[op.name] = _NO_REAL_FORM
        elif operands and op.type in _TO_REAL:
            self.replaced[op.outputs[0].name] = _TO_REAL[op.type](operands[0], op)
        elif op.type == "IRFFT" and (length := _transform_length(op)) and operands[0][0].shape[-1]:
            self.replaced |= fourier.inverse(_both(operands[0]), op.outputs[0], length, self._finder)
        elif op.type == "IRFFT":
            self.obstacles[op.name] = "needs a fixed number of bins. Pin the input's shape"
        elif operands:
            self.obstacles[op.name] = _NO_REAL_FORM

    def _complex_results(self, op: Any, operands: list[Pair]) -> list[Pair]:
        dtype = op.outputs[0].dtype.real_dtype
        if op.type == "Const":
            value = tf.get_static_value(op.outputs[0])
            return [[tf.constant(part) for part in ((value.real, value.imag) if value.imag.any() else (value.real,))]]
        if op.type == "Complex":
            return [_broadcast(*op.inputs)]
        if op.type == "Cast":
            return [[tf.cast(part, dtype) for part in (operands[0] if operands else op.inputs)]]
        if op.type == "RFFT" and (length := _transform_length(op)):
            return [fourier.forward(op.inputs[0], length, self._finder)]
        if op.type in _ARITHMETIC:
            return [_ARITHMETIC[op.type](*operands)]
        if op.type == "Pow" and np.array_equal(tf.get_static_value(op.inputs[1]), 2):
            return [_multiply(operands[0], operands[0])]
        is_adjoint = any(op.node_def.attr[name].b for name in ("adj_x", "adj_y") if name in op.node_def.attr)
        if op.type in _PRODUCTS and len(operands) == 2 and not is_adjoint:
            return [_multiply(operands[0], operands[1], lambda left, right: _on_one_part(op, [left, right])[0])]
        if op.type not in _LINEAR:
            return []
        if any(len(pair) == 2 for pair in operands):
            operands = list(map(_both, operands))
        parts = [_on_one_part(op, [pair[index] for pair in operands]) for index in range(len(operands[0]))]
        return [list(pair) for pair in zip(*parts, strict=True)]


def _transform_length(op: Any) -> int | None:
    length = tf.get_static_value(op.inputs[1])
    is_known = length is not None and op.inputs[0].shape.rank
    return int(length[0]) if is_known and length[0] <= _LONGEST_TRANSFORM else None


def _broadcast(real: Tensor, imaginary: Tensor) -> Pair:
    """Broadcast the parts against each other. Two dynamic sizes may differ, since one of them may be 1."""
    are_from_one_split = real.op is imaginary.op and real.op.type in ("Split", "Unpack")
    if real is imaginary or are_from_one_split or (real.shape.is_fully_defined() and real.shape == imaginary.shape):
        return [real, imaginary]
    return [real + tf.zeros_like(imaginary), imaginary + tf.zeros_like(real)]


def _on_one_part(op: Any, parts: list[Tensor]) -> list[Tensor]:
    given = iter(parts)
    inputs = [next(given) if tensor.dtype.is_complex else tensor for tensor in op.inputs]
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    for name in ("T", "Tparams"):
        if name in attributes:
            attributes[name] = tf.compat.v1.AttrValue(type=parts[0].dtype.as_datatype_enum)
    return list(op.graph.create_op(op.type, inputs, attrs=attributes).outputs)
