"""Computing in float16, between float32 inputs and outputs.

A run of float16 nodes starts at a convolution or a matrix product, where the gain is, and goes on through the ops
that are safe there. What scales a raw input, or takes statistics, so stays as it is.

    Relu(Conv(x, w))  ->  Cast(Relu(Conv(Cast(x, float16), w in float16)), float32)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import (
    Array,
    attribute,
    edited,
    is_kind,
    is_op,
    label,
    reads,
    traits_of,
)
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.fourier_layers import spectral_nodes
from tf2onnx_ctpad.passes.lower.centring import is_fused_with_its_sum
from tf2onnx_ctpad.shapes.traits import PRODUCTS, SHAPE_OPS, Kind

LARGEST = 65504.0
SMALLEST_PEAK = 1e-4  # Just below this, float16 starts to lose digits.

_SPECTRAL = "it belongs to a Fourier transform, whose quiet frequencies float16 would lose"


@dataclass(frozen=True)
class KeptNode:
    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class Vetoes:
    """The values that running the model has shown to need float32."""

    out_of_range: dict[str, str] = field(default_factory=dict)  # values that float16 cannot hold, and why
    inaccurate: set[str] = field(default_factory=set)  # values that must be computed in float32


@dataclass
class Float16Edits:
    float16_nodes: int = 0
    kept: list[KeptNode] = field(default_factory=list)  # where a run of float16 could not start or go on
    float16_names: dict[str, str] = field(default_factory=dict)  # for each value that is now computed in float16


def peak_of(value: Array) -> float:
    return float(np.abs(value[np.isfinite(value)]).max(initial=0))


def compute_in_float16(root: Scope, vetoes: Vetoes) -> Float16Edits:
    """Queue the edits. Each float32 value keeps its name."""
    result = Float16Edits()
    cast: dict[str, str] = {}
    spectral = spectral_nodes(root)

    def why_kept(scope: Scope, node: NodeProto) -> str | None:
        return _SPECTRAL if id(node) in spectral else _why_kept(scope, node, result.float16_names, vetoes)

    for scope, node in root.walk():
        follows = scope is root and any(name in result.float16_names for name in reads(node))
        if follows and any(why_kept(scope, product) for product in _products_behind_transpose(scope, node)):
            continue
        if follows and is_kind(node, *SHAPE_OPS):
            root.replace(node, [edited(node, [result.float16_names[node.input[0]]])])
        elif follows or (is_kind(node, *PRODUCTS) and _operands(scope, node)):
            if reason := why_kept(scope, node):
                result.kept.append(KeptNode(scope.name_of(node), node.op_type, reason))
            else:
                _rewrite(root, node, result.float16_names, cast)
                result.float16_nodes += 1
    return result


def _products_behind_transpose(scope: Scope, node: NodeProto) -> list[NodeProto]:
    """No Cast may come between a Transpose and a MatMul: the CUDA provider's fusion of the three does not load."""
    readers = scope.consumers(node.output[0]) if is_op(node, "Transpose") else ()
    return [reader for reader in readers if is_op(reader, "MatMul")]


def _operands(scope: Scope, node: NodeProto) -> list[str]:
    """Return the inputs that have the type of the result, if that is float32."""
    names = node.input[:1] if is_kind(node, Kind.RESIZE) else node.input  # A resize's scales are always float32.
    return [name for name in names if name and scope.dtype(name) == TensorProto.FLOAT]


def _why_kept(scope: Scope, node: NodeProto, float16_names: Mapping[str, str], vetoes: Vetoes) -> str | None:
    operands = _operands(scope, node)
    if not scope.is_main_graph:
        return "it is inside a loop, a branch or a function, where its values cannot be measured"
    if is_op(node, "QuantizeLinear") or any(is_op(scope.producer(name), "DequantizeLinear") for name in operands):
        return "it is quantized"
    if veto := next(filter(None, map(vetoes.out_of_range.get, (*node.output, *operands))), None):
        return veto
    if not vetoes.inaccurate.isdisjoint(node.output):
        return "its result, or what is computed from it, would lose its accuracy"
    if not is_kind(node, *PRODUCTS) and (reason := _why_unsafe(scope, node, float16_names)):
        return reason
    for value in (scope.constant(name) for name in operands):
        peak = 0 if value is None else peak_of(value)
        if peak > LARGEST or 0 < peak < SMALLEST_PEAK:
            return f"a constant of size {peak:.2g} does not fit float16"
    return None


def _why_unsafe(scope: Scope, node: NodeProto, float16_names: Mapping[str, str]) -> str | None:
    operands = _operands(scope, node)
    is_square = is_op(node, "Mul") and node.input[0] == node.input[1]
    if is_kind(node, Kind.REDUCTION) or ((is_square or is_op(node, "Pow")) and not _ends_in_tanh(scope, node)):
        return "sums and powers overflow early, or lose their accuracy"
    if _has_float16_intermediates(scope, node):
        return "its CUDA kernel holds intermediate results in float16, where they can overflow"
    first_opset = traits_of(node).float16_opset
    if first_opset is None or attribute(node, "training_mode", 0) or not operands:
        return "this op is not known to be accurate and on the GPU in float16"
    if scope.opset < first_opset:
        return f"it would leave the GPU before opset {first_opset}"
    if any(name not in float16_names and scope.constant(name) is None for name in operands):
        return "another of its inputs is float32"
    return None


def _has_float16_intermediates(scope: Scope, node: NodeProto) -> bool:
    """Return whether the CUDA kernel holds a variance, or another value far above the node's own, in float16."""
    if is_op(node, "LayerNormalization"):
        return is_fused_with_its_sum(scope, node.input[0])
    is_linear_upsample = is_op(node, "Upsample") and attribute(node, "mode", b"nearest") != b"nearest"
    return is_linear_upsample or is_op(node, "InstanceNormalization")


def _ends_in_tanh(scope: Scope, node: NodeProto, steps: int = 5) -> bool:
    """Return whether the result only feeds a Tanh, as the cube in gelu does. An overflow then does no harm."""
    reader = scope.sole_consumer(node.output[0])
    if reader is None or not steps:
        return False
    return is_op(reader, "Tanh") or (is_op(reader, "Mul", "Add") and _ends_in_tanh(scope, reader, steps - 1))


def _rewrite(scope: Scope, node: NodeProto, float16_names: dict[str, str], cast: dict[str, str]) -> None:
    build = scope.builder(label(node))
    operands = _operands(scope, node)
    for name in operands:
        if name not in float16_names and name not in cast:
            cast[name] = _as_float16(scope, build, name, float16_names)
    inputs = [(float16_names.get(name) or cast[name]) if name in operands else name for name in node.input]
    results = list(node.output if is_op(node, "Split") else node.output[:1])
    float16_names.update((name, build.name("half")) for name in results)
    rewritten = edited(node, inputs, [float16_names.get(name, name) for name in node.output])
    rewritten.name = scope.name_of(node)
    build.nodes.append(rewritten)
    for name in results:  # The Casts that nothing reads are dropped.
        build.cast(float16_names[name], TensorProto.FLOAT)
        build.finish(name)
        if node.domain == DOMAIN:  # onnxruntime infers no type for our op.
            scope.declare(float16_names[name], helper.make_tensor_type_proto(TensorProto.FLOAT16, scope.shape(name)))
    scope.replace(node, build.nodes)


def _as_float16(scope: Scope, build: Builder, name: str, float16_names: Mapping[str, str]) -> str:
    producer = scope.producer(name)
    if producer is not None and _products_behind_transpose(scope, producer):
        source = float16_names.get(producer.input[0]) or _as_float16(scope, build, producer.input[0], float16_names)
        return build.op("Transpose", source, perm=attribute(producer, "perm"))
    value = scope.constant(name)
    return (
        build.cast(name, TensorProto.FLOAT16) if value is None else build.constant(value.astype(np.float16), "weights")
    )
