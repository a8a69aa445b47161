"""Detecting float16 models, and emulating a GPU's float16 rounding on the CPU."""

from __future__ import annotations

from functools import partial

from onnx import ModelProto, NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.ir.nodes import attribute, copied, edited, is_kind, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.lower.cuda import has_float16_variance
from tf2onnx_ctpad.shapes.traits import Kind

KEEP_IDENTITIES = ["EliminateIdentity"]  # Disable these optimisers for a model from `with_true_rounding`.


def has_float16_convolution(model: ModelProto) -> bool:
    return any(
        scope.dtype(node.input[1]) == TensorProto.FLOAT16
        for scope, node in graph_of(model).walk()
        if is_kind(node, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION)
    )


def with_true_rounding(model: ModelProto) -> ModelProto:
    """Return a copy in which each float16 Op(x) becomes Identity(Identity(Op(x))), so that the CPU really rounds it.

    Left alone the CPU provider computes a run of float16 nodes in float32, and so hides the rounding and the overflow
    that a GPU would have. It does keep the type of two Identity nodes in a row.
    """
    editor = ModelEditor(copied(model))
    _write_out_cuda_kernels(editor.root)
    editor.commit()
    for scope, node in editor.root.walk():
        float16_outputs = [name for name in node.output if name and scope.dtype(name) == TensorProto.FLOAT16]
        if float16_outputs and not is_op(node, "Constant", "If", "Loop", "Scan") and node.domain in ("", DOMAIN):
            build = scope.builder(label(node))
            unrounded = {name: build.name("unrounded") for name in float16_outputs}
            for name in float16_outputs:
                build.op("Identity", build.op("Identity", unrounded[name]))
                build.finish(name)
            outputs = [unrounded.get(name, name) for name in node.output]
            scope.replace(node, [edited(node, outputs=outputs), *build.nodes])
    editor.commit()
    return editor.model.proto


def _write_out_cuda_kernels(root: Scope) -> None:
    """Some CUDA kernels round to float16 between their own steps, so each of those steps becomes a node."""
    for scope, node in root.walk():
        build = scope.builder(label(node))
        if has_float16_variance(scope, node) and (shape := scope.shape(node.input[0])):
            _instance_normalization(build, node, len(shape))
        elif is_op(node, "Elu", "Selu", "Softplus") and scope.dtype(node.input[0]) == TensorProto.FLOAT16:
            _exponential_activation(build, node)
        if build.nodes:
            scope.replace(node, build.finish(node.output[0]))


def _instance_normalization(build: Builder, node: NodeProto, rank: int) -> None:
    """InstanceNormalization(x) becomes scale * (x - mean) / Sqrt(variance + epsilon) + B, with float32 statistics."""
    x = node.input[0]
    axes = list(range(2, rank))
    single = build.cast(x, TensorProto.FLOAT)
    mean = build.reduce("ReduceMean", single, axes)
    centred = build.op("Sub", single, mean)
    variance = build.reduce("ReduceMean", build.op("Mul", centred, centred), axes)
    mean, variance = (build.cast(name, TensorProto.FLOAT16) for name in (mean, variance))
    epsilon = build.number(attribute(node, "epsilon", 1e-5), TensorProto.FLOAT16)
    scale, shift = (build.unsqueeze(name, range(1, rank - 1)) for name in node.input[1:])
    scaled = build.op("Mul", scale, build.op("Sub", x, mean))
    build.op("Add", build.op("Div", scaled, build.op("Sqrt", build.op("Add", variance, epsilon))), shift)


def _exponential_activation(build: Builder, node: NodeProto) -> None:
    """Elu, Selu and Softplus become Exp and arithmetic, since rounding exp(x) near 1 swamps a small result."""
    x = node.input[0]
    number = partial(build.number, dtype=TensorProto.FLOAT16)
    positive = build.op("Relu", x)
    if is_op(node, "Softplus"):
        decayed = build.op("Exp", build.op("Neg", build.op("Abs", x)))
        build.op("Add", positive, build.op("Log", build.op("Add", decayed, number(1))))
        return
    alpha = attribute(node, "alpha", 1.0 if is_op(node, "Elu") else 1.6732632)
    gamma = attribute(node, "gamma", 1.0 if is_op(node, "Elu") else 1.050701)
    negative = build.op("Sub", build.op("Exp", build.op("Neg", build.op("Relu", build.op("Neg", x)))), number(1))
    build.op("Add", build.op("Mul", positive, number(gamma)), build.op("Mul", negative, number(alpha * gamma)))
