"""Quantized tensors as uint8 for onnxruntime, and as int8 for TensorRT. The values are the same.

Without VNNI, x86 multiplies uint8 by int8 with an instruction whose sum of two products saturates at 16 bits. The
activations change with the weights, or onnxruntime would compute the layers with several readers in float.

    DequantizeLinear(int8 w, scale, zero)  <->  DequantizeLinear(uint8 w + 128, scale, zero + 128)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, edited, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.shapes.traits import PRODUCTS, SELECTING, Kind

# Each op's positions of its weights and of their zero point.
_POSITIONS = {
    "DequantizeLinear": (0, 2),
    "ConvInteger": (1, 3),
    "MatMulInteger": (1, 3),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
}
_MOVING = (*SELECTING, Kind.SPLIT, Kind.POOLING)


def _operands(node: NodeProto) -> tuple[str, str]:
    weights, zero = _POSITIONS[node.op_type]
    return node.input[weights], optional_input(node, zero)


def _has_weights_of(scope: Scope, node: NodeProto, dtype: int) -> bool:
    if not is_op(node, *_POSITIONS):
        return False
    weights, zero = _operands(node)
    if scope.dtype(weights) != dtype or (zero and scope.constant(zero) is None):
        return False
    quantizer = scope.producer(weights)
    if quantizer is not None and is_op(quantizer, "QuantizeLinear"):
        is_constant = scope.is_stored(quantizer.input[0]) and is_op(node, "DequantizeLinear")
        return is_constant and _readers_of(scope, quantizer) is not None
    return scope.is_stored(weights) and (weights not in scope.inputs or scope.constant(weights) is not None)


def _quantized_activations(scope: Scope, name: str) -> Iterator[str]:
    """Yield the integers that these weights multiply. The optimiser moves a quantizer through ops that only move."""
    for reader in scope.consumers(name):
        if is_kind(reader, *_MOVING):
            yield from _quantized_activations(scope, reader.output[0])
        if is_kind(reader, *PRODUCTS) and reader.input[1] == name:
            source = scope.producer(reader.input[0])
            while source is not None and is_kind(source, *_MOVING):
                source = scope.producer(source.input[0])
            if source is not None and is_op(source, "DequantizeLinear"):
                yield source.input[0]


def has_signed_weights(scope: Scope, node: NodeProto) -> bool:
    if not _has_weights_of(scope, node, TensorProto.INT8):
        return False
    if is_op(node, "DequantizeLinear"):
        return any(_quantized_activations(scope, node.output[0]))
    return scope.dtype(node.input[0]) == TensorProto.UINT8


def mixes_signs(scope: Scope, node: NodeProto) -> bool:
    """Return whether the file itself multiplies uint8 by these int8 weights, and not only the optimiser."""
    return has_signed_weights(scope, node) and (
        not is_op(node, "DequantizeLinear")
        or TensorProto.UINT8 in map(scope.dtype, _quantized_activations(scope, node.output[0]))
    )


def has_shifted_weights(scope: Scope, node: NodeProto) -> bool:
    if not is_op(node, "DequantizeLinear") or not _has_weights_of(scope, node, TensorProto.UINT8):
        return False
    zero = scope.constant(optional_input(node, 2))
    return zero is not None and bool((zero == 128).all())


def lacks_a_zero_point(scope: Scope, node: NodeProto) -> bool:
    return is_op(node, "MatMulInteger") and has_signed_weights(scope, node) and not _operands(node)[1]


def name_the_zero_point(scope: Scope, node: NodeProto, build: Builder) -> None:
    build.like(node, [*node.input[:2], optional_input(node, 2), build.constant(np.array(0, np.int8))])


def make_unsigned(scope: Scope, nodes: Sequence[NodeProto]) -> None:
    _shift_all(scope, TensorProto.INT8, [*nodes, *(node for node in scope.nodes if is_op(node, "DequantizeLinear"))])
    for node in scope.nodes:
        zero = scope.constant(optional_input(node, 2)) if is_kind(node, Kind.QUANTIZER) else None
        if zero is not None and zero.dtype == np.int8 and zero.size == 1 and not scope.is_replaced(node):
            _requantize(scope, node, zero)


def _requantize(scope: Scope, node: NodeProto, zero: Array) -> None:
    """An int8 input or output keeps its type. A pair of the same scale beside it lets its layer run in integers too."""
    build = scope.builder(f"{scope.name_of(node)}/lowered")
    operands = node.input[1], _shifted(build, zero)
    is_input = is_op(node, "DequantizeLinear")
    value = build.like(node, node.input) if is_input else node.input[0]
    value = build.op("DequantizeLinear", build.op("QuantizeLinear", value, *operands), *operands)
    if not is_input:
        build.like(node, [value, *node.input[1:]])
    scope.replace(node, build.finish(node.output[0]))


def make_signed(scope: Scope, nodes: Sequence[NodeProto]) -> None:
    _shift_all(scope, TensorProto.UINT8, nodes)


def _shift_all(scope: Scope, dtype: int, weighted: Sequence[NodeProto]) -> None:
    """Give the other type to the weights of these nodes, and to each tensor between a quantizer and its readers."""
    for quantizer in scope.nodes:
        is_wanted = is_op(quantizer, "QuantizeLinear") and scope.dtype(quantizer.output[0]) == dtype
        readers = _readers_of(scope, quantizer) if is_wanted else None
        for node in [] if readers is None else [quantizer, *readers]:
            if is_kind(node, Kind.QUANTIZER):
                build = scope.builder(f"{scope.name_of(node)}/lowered")
                zero = _shifted(build, scope.constant(node.input[2]))
                scope.replace(node, [*build.nodes, edited(node, [*node.input[:2], zero], output_dtype=None)])
            for name in [] if is_op(node, "DequantizeLinear") else node.output:
                scope.forget_shape(name)  # Its stored type would be stale.
    for node in weighted:
        if _has_weights_of(scope, node, dtype) and not scope.is_replaced(node):
            _shift_weights(scope, node)


def _readers_of(scope: Scope, quantizer: NodeProto) -> list[NodeProto] | None:
    """Return the nodes that move or dequantize the integers, if nothing else sees them and each zero point is known."""

    def walk(name: str) -> Iterator[NodeProto | None]:
        if name in scope.outputs:
            yield None
        for node in scope.consumers(name):
            is_moved = is_kind(node, *_MOVING) and name not in node.input[1:]
            yield node if is_moved or is_op(node, "DequantizeLinear") else None
            yield from (item for result in node.output[: len(node.output) * is_moved] for item in walk(result))

    found = list(walk(quantizer.output[0]))
    readers = list(filter(None, found))
    quantizers = [quantizer, *(node for node in readers if is_op(node, "DequantizeLinear"))]
    are_known = all(scope.constant(optional_input(node, 2)) is not None for node in quantizers)
    return readers if are_known and len(readers) == len(found) else None


def _shifted(build: Builder, value: Array | None) -> str:
    value = np.asarray(value)
    other = np.int8 if value.dtype == np.uint8 else np.uint8
    return build.constant(np.asarray(value.view(np.uint8) ^ np.uint8(128)).view(other), "weights")


def _shift_weights(scope: Scope, node: NodeProto) -> None:
    build = scope.builder(f"{scope.name_of(node)}/lowered")
    weights, zero = _operands(node)
    scales = scope.shape(node.input[1]) if is_op(node, "DequantizeLinear") else ()
    zeros = scope.constant(zero) if zero else np.zeros([size or 0 for size in scales or ()], np.int8)
    weights_position, zero_position = _POSITIONS[node.op_type]
    inputs = [optional_input(node, index) for index in range(max(len(node.input), zero_position + 1))]
    inputs[weights_position], inputs[zero_position] = _shifted(build, scope.constant(weights)), _shifted(build, zeros)
    scope.replace(node, [*build.nodes, edited(node, inputs)])
