"""Complex tensors as pairs of real ones, since no ONNX runtime computes with complex numbers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights
from tf2onnx_ctpad_handlers.lowering import fourier, pairs
from tf2onnx_ctpad_handlers.lowering.framing import FrameFinder
from tf2onnx_ctpad_handlers.lowering.pairs import Pair, Tensor
from tf2onnx_ctpad_handlers.lowering.tensor_sizes import TensorSizes

_TRANSFORMS = [f"{name}{axes}" for name in ("FFT", "IFFT", "RFFT", "IRFFT") for axes in ("", "2D", "3D")]
_SOURCES = ("Complex", *_TRANSFORMS)
_ONLY_COMPLEX = ("ComplexAbs", "Real", "Imag", "Angle", "Conj")
_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum")
_NO_REAL_FORM = "cannot be converted on complex numbers. Compute it on tf.math.real and tf.math.imag"
# These treat both parts alike.
_LINEAR = {
    *("Identity", "StopGradient", "Reshape", "Transpose", "ExpandDims", "Squeeze", "StridedSlice", "Slice", "GatherV2"),
    *("Pad", "MirrorPad", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Tile", "ReverseV2", "BroadcastTo"),
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "Select", "SelectV2", "ZerosLike", "EnsureShape", "Roll"),
}


_ARITHMETIC: dict[str, Callable[..., Pair]] = {
    "Mul": pairs.multiply,
    "Square": lambda value: pairs.multiply(value, value),
    "RealDiv": pairs.divide,
    "DivNoNan": pairs.divide_or_zero,
    "Sign": lambda value: pairs.divide_or_zero(value, [pairs.magnitude(value)]),
    "Conj": pairs.conjugate,
    "Exp": pairs.exponential,
}
_TO_REAL: dict[str, Callable[[Pair, Any], Tensor]] = {
    "Real": lambda value, op: value[0],
    "Imag": lambda value, op: pairs.both(value)[1],
    "ComplexAbs": lambda value, op: pairs.magnitude(value),
    "Angle": lambda value, op: tf.atan2(pairs.both(value)[1], value[0]),
    "Cast": lambda value, op: tf.cast(value[0], op.outputs[0].dtype),
    "Shape": lambda value, op: tf.shape(value[0], op.outputs[0].dtype),
    "Size": lambda value, op: tf.size(value[0], op.outputs[0].dtype),
}


def has_work(graph_def: GraphDef, ops_of_the_user: Collection[str]) -> bool:
    """Complex numbers stay if the user converts or keeps an op on them."""
    op_types = {node.op for node in graph_def.node}
    return not op_types.isdisjoint(_SOURCES) and not op_types & {*_SOURCES, *_ONLY_COMPLEX} & set(ops_of_the_user)


def lower(
    graph: Any, graph_def: GraphDef, weights: Weights, io_tensors: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Op(a + bi) becomes real ops on a and b. Return the replaced tensors, and why any node cannot be lowered."""
    for name in io_tensors:
        if graph.get_tensor_by_name(name).dtype.is_complex:
            raise LayerError(
                graph_defs.node_of(name),
                "an input or output cannot be complex in ONNX. Take or return the real and imaginary parts",
            )
    # State has values too, which are not constant.
    constants = {name: value for name, value in weights.items() if f"{name}:0" not in io_tensors}
    lowering = _Lowering(FrameFinder(graph, constants), TensorSizes(graph))
    for node in graph_defs.in_topological_order(graph_def):
        with tf.name_scope(f"{node.name}/real/"):
            lowering.visit(graph.get_operation_by_name(node.name))
    return lowering.replaced, lowering.obstacles


class _Lowering:
    def __init__(self, finder: FrameFinder, sizes: TensorSizes) -> None:
        self.replaced: dict[str, Tensor] = {}  # Real tensors that are now computed without complex ones.
        self.obstacles: dict[str, str] = {}  # Nodes that cannot be lowered, and why.
        self._pairs: dict[str, Pair] = {}
        self._finder = finder
        self._sizes = sizes

    def visit(self, op: Any) -> None:
        if squared := self._squared_magnitude(op):  # A power spectrum needs no root, and none of its care.
            self.replaced[op.outputs[0].name] = pairs.power(squared)
        complex_inputs = [tensor for tensor in op.inputs if tensor.dtype.is_complex]
        if not op.outputs or any(tensor.name not in self._pairs for tensor in complex_inputs):
            return
        operands = [self._pairs[tensor.name] for tensor in complex_inputs]
        if op.type in _TRANSFORMS:
            self._transform(op, operands[0] if operands else [op.inputs[0]])
        elif op.outputs[0].dtype.is_complex:
            for tensor, pair in zip(op.outputs, self._complex_results(op, operands), strict=False):
                self._pairs[tensor.name] = pair
            if operands and op.outputs[0].name not in self._pairs:
                self.obstacles[op.name] = _NO_REAL_FORM
        elif operands and op.type in _TO_REAL:
            self.replaced[op.outputs[0].name] = _TO_REAL[op.type](operands[0], op)
        elif operands:
            self.obstacles[op.name] = _NO_REAL_FORM

    def _squared_magnitude(self, op: Any) -> Pair | None:
        source = op.inputs[0].op if op.type in ("Square", "Mul", "Pow") else None
        if source is None or source.type != "ComplexAbs":
            return None
        exponent = tf.get_static_value(op.inputs[1]) if op.type == "Pow" else None
        is_square = np.array_equal(np.asarray(exponent), 2) if op.type == "Pow" else op.inputs[-1] is op.inputs[0]
        return self._pairs.get(source.inputs[0].name) if is_square else None

    def _transform(self, op: Any, value: Pair) -> None:
        result, count = op.outputs[0], int(op.type[-2]) if op.type.endswith("D") else 1
        is_real, is_inverse = "RFFT" in op.type, op.type.startswith("I")
        sizes = self._sizes.values(op.inputs[1].name) if is_real else self._sizes.shape(op.inputs[0].name)
        fixed = [None] * count if sizes is None else [size.value for size in sizes[-count:]]
        # A matrix for an image's side can be computed in each run. One for the length of a recording cannot.
        if not value[0].shape.rank or max(length or 0 for length in fixed) > fourier.LONGEST or fixed == [None]:
            self.obstacles[op.name] = f"needs a fixed length of at most {fourier.LONGEST}. Pin the input's shape"
        elif op.type == "RFFT":
            self._pairs[result.name] = fourier.forward(op.inputs[0], fixed[0] or 0, self._finder)
        elif op.type == "IRFFT" and value[0].shape[-1]:
            self.replaced |= fourier.inverse(pairs.both(value), result, fixed[0] or 0, self._finder)
        else:
            computed = op.inputs[1] if is_real else tf.shape(value[0])
            lengths = [length or computed[axis] for axis, length in enumerate(fixed, -count)]
            value = fourier.along_last_axes(value, lengths, is_real, is_inverse)
            if result.dtype.is_complex:
                self._pairs[result.name] = value
            else:
                self.replaced[result.name] = value[0]

    def _complex_results(self, op: Any, operands: list[Pair]) -> list[Pair]:
        dtype = op.outputs[0].dtype.real_dtype
        if op.type == "Const":
            value = tf.get_static_value(op.outputs[0])
            return [[tf.constant(part) for part in ((value.real, value.imag) if value.imag.any() else (value.real,))]]
        if op.type == "Complex":
            return [_broadcast(*op.inputs)]
        if op.type == "Cast":
            return [[tf.cast(part, dtype) for part in (operands[0] if operands else op.inputs)]]
        if op.type in _ARITHMETIC:
            return [_ARITHMETIC[op.type](*operands)]
        if op.type == "Pow" and np.array_equal(tf.get_static_value(op.inputs[1]), 2):
            return [pairs.multiply(operands[0], operands[0])]
        is_adjoint = any(op.node_def.attr[name].b for name in ("adj_x", "adj_y") if name in op.node_def.attr)
        if op.type in _PRODUCTS and len(operands) == 2 and not is_adjoint:
            return [pairs.multiply(operands[0], operands[1], lambda left, right: _on_one_part(op, [left, right])[0])]
        if op.type not in _LINEAR:
            return []
        if any(len(pair) == 2 for pair in operands):
            operands = list(map(pairs.both, operands))
        parts = [_on_one_part(op, [pair[index] for pair in operands]) for index in range(len(operands[0]))]
        return [list(pair) for pair in zip(*parts, strict=True)]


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
