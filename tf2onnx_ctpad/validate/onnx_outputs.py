"""Where an ONNX model's outputs come from, as far as that bears on comparing them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.dependence import upstream
from tf2onnx_ctpad.ir.nodes import attribute, bodies, is_kind, is_op, optional_input, reads, subgraphs, traits_of
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.runtime.endings import Step, affine, ending_of
from tf2onnx_ctpad.runtime.runnable import OutputTraits
from tf2onnx_ctpad.shapes.traits import PRODUCTS, SELECTING, SHAPE_OPS, Kind

_AVERAGING = ("Cast", "Concat", "Split", "Pad", "Resize", "Upsample", "MaxPool", "AveragePool", "ReduceMean", "Clip")
_SMALL_INTEGERS = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)
_APPROXIMATION = 1e-6  # Runtimes compute Sigmoid and Tanh with about this error, however small the result.


def output_traits(scope: Scope, output: str) -> OutputTraits:
    nodes = upstream(scope, output)
    inner = [item for node in nodes for _, graph in subgraphs(node) for body in bodies(graph) for item in body.node]
    op_types = {node.op_type for node in (*nodes, *inner)}
    is_training = any(is_op(node, "Dropout") and len(node.input) > 2 for node in nodes)
    in_float16 = [node for node in nodes if scope.dtype(node.output[0]) == TensorProto.FLOAT16]
    layers = sum(is_kind(node, *PRODUCTS) for node in in_float16)
    return OutputTraits(
        is_random=is_training or any(traits_of(node).is_random for node in (*nodes, *inner)),
        is_quantized=any(word in op_type for op_type in op_types for word in ("uantize", "QLinear", "Integer")),
        narrows=any(is_op(node, "Cast") and attribute(node, "to") in _SMALL_INTEGERS for node in nodes),
        is_from_values=output in scope.inputs or any(_reads_an_input(scope, node) for node in nodes),
        float16_layers=max(layers, bool(in_float16)),
        ending=replace(ending_of(output, partial(_step, scope)), quantization=_quantization(scope, output)),
    )


def _step(scope: Scope, name: str) -> Step | None:
    node = scope.producer(name)
    if node is None:
        return None
    shape = scope.shape(name)
    if is_op(node, "Reshape") and (sizes := scope.sizes.shape(name)):
        shape = tuple(size.value for size in sizes)
    step = Step(node.op_type, [item for item in node.input if item and not scope.is_stored(item)], shape)
    if is_op(node, "Softmax", "LogSoftmax", "Hardmax"):
        axis, rank = attribute(node, "axis", 1 if scope.opset < 13 else -1), len(shape or ())
        # Before opset 13, it runs over all axes from that one on.
        return replace(step, axis=axis) if scope.opset >= 13 or axis in (-1, rank - 1) else replace(step, op="")
    if is_kind(node, *PRODUCTS) or is_op(node, "QLinearConv"):
        return replace(step, axis=-1 if is_kind(node, Kind.MATRIX_PRODUCT) else 1)
    if is_op(node, "Transpose"):
        return replace(step, perm=attribute(node, "perm", range(len(shape or ()))[::-1]))
    if len(node.input) == 2 and len(step.inputs) == 1:
        is_first = scope.is_stored(node.input[0])
        constant = scope.constant(node.input[not is_first])
        if constant is not None and constant.size == 1 and constant.dtype.kind in "fiu":
            return replace(step, affine=affine(node.op_type, constant.item(), is_first))
    return step


def _quantization(scope: Scope, output: str) -> tuple[float, float] | None:
    node = _origin(scope, output)
    if node is None or not is_op(node, "QuantizeLinear"):
        return None
    scale, zero = scope.constant(node.input[1]), scope.constant(optional_input(node, 2))
    return None if scale is None or scale.size != 1 else (scale.item(), 0 if zero is None else zero.item())


def _reads_an_input(scope: Scope, node: NodeProto) -> bool:
    return not is_kind(node, *SHAPE_OPS) and not scope.inputs.isdisjoint(reads(node))


def _origin(scope: Scope, name: str) -> NodeProto | None:
    node = scope.producer(name)
    while node is not None and (is_op(node, "Identity") or is_kind(node, *SELECTING)):
        node = scope.producer(node.input[0])
    return node


def quantizer_step(scope: Scope, output: str) -> float:
    node = _origin(scope, output)
    scale = scope.constant(node.input[1]) if node is not None and is_op(node, "DequantizeLinear") else None
    return 0.0 if scale is None else float(scale.max())


def is_rounded(scope: Scope, output: str) -> bool:
    """Return whether these integers are a rounded measure, such as pixels or samples, and not labels."""
    node = _origin(scope, output)
    if node is None or is_op(node, "QuantizeLinear"):
        return node is not None
    is_small_integer = scope.dtype(output) in _SMALL_INTEGERS
    while node is not None and is_op(node, "Cast", "Clip", "Round", "Floor", "Min", "Max"):
        node = _origin(scope, node.input[0])
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
    return is_small_integer and node is not None and scope.dtype(node.output[0]) in floats


def approximation(scope: Scope, output: str, depth: int = 6) -> float:
    """Return the error that `output` inherits from a Sigmoid or Tanh upstream. It dwarfs an empty mask's values."""
    node = _origin(scope, output)
    if node is None or not depth:
        return 0.0
    if is_op(node, "Sigmoid", "Tanh"):
        return _APPROXIMATION
    if not is_op(node, *_AVERAGING, "Add", "Sub", "Mul", "Div"):
        return 0.0
    inherited = max(approximation(scope, name, depth - 1) for name in node.input)
    if inherited and is_op(node, "Mul", "Div"):
        factors = [value for name in node.input if (value := scope.constant(name)) is not None and value.size]
        if not factors or not factors[0].all():
            return 0.0
        return inherited * float(np.abs(factors[0]).max() if is_op(node, "Mul") else 1 / np.abs(factors[0]).min())
    return inherited
