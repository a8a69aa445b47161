"""Where an ONNX model's outputs come from, as far as that bears on comparing them."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.graph.dependence import upstream
from tf2onnx_ctpad.graph.nodes import attribute, bodies, is_kind, is_op, reads, subgraphs, traits_of
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.runtime.runnable import OutputTraits
from tf2onnx_ctpad.symbolic.traits import MEASURING, PRODUCTS, SELECTING

_AVERAGING = ("Cast", "Concat", "Split", "Pad", "Resize", "Upsample", "MaxPool", "AveragePool", "ReduceMean", "Clip")
_SMALL_INTEGERS = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)
APPROXIMATION = 1e-6  # Runtimes compute Sigmoid and Tanh with about this error, however small the result.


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
        is_saturating=is_op(_origin(scope, output), "Sigmoid", "Softmax"),
        is_from_values=output in scope.inputs or any(_reads_an_input(scope, node) for node in nodes),
        float16_layers=max(layers, bool(in_float16)),
    )


def _reads_an_input(scope: Scope, node: NodeProto) -> bool:
    return not is_kind(node, *MEASURING) and not scope.inputs.isdisjoint(reads(node))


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
        return APPROXIMATION
    if not is_op(node, *_AVERAGING, "Add", "Sub", "Mul", "Div"):
        return 0.0
    inherited = max(approximation(scope, name, depth - 1) for name in node.input)
    if inherited and is_op(node, "Mul", "Div"):
        factors = [value for name in node.input if (value := scope.constant(name)) is not None and value.size]
        if not factors or not factors[0].all():
            return 0.0
        return inherited * float(np.abs(factors[0]).max() if is_op(node, "Mul") else 1 / np.abs(factors[0]).min())
    return inherited
