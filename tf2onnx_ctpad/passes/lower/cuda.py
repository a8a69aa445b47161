"""Single nodes that the CUDA provider fails on, each with its test and its rewrite."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, is_op, is_transposed_convolution, optional_input
from tf2onnx_ctpad.ir.operands import repetitions
from tf2onnx_ctpad.ir.scope import Scope

MOST_NORMALISED_AXES = 5  # cuDNN's batch normalisation takes no higher rank.


def _rank(scope: Scope, node: NodeProto) -> int:
    return len(scope.shape(node.input[0]) or ())


def has_unnamed_bias(scope: Scope, node: NodeProto) -> bool:
    """Inlining our function gives its ConvTranspose an empty name for a bias that the call leaves out."""
    if node.domain == DOMAIN:
        return is_transposed_convolution(node) and not optional_input(node, 2)
    return is_op(node, "Conv", "ConvTranspose") and node.input[2:] == [""]


def name_the_bias(scope: Scope, node: NodeProto, build: Builder) -> None:
    """Conv(x, w, "") becomes Conv(x, w), and our op gets a bias of zeros."""
    x, weights = node.input[:2]
    if node.domain != DOMAIN:
        build.like(node, [x, weights])
        return
    groups = attribute(node, "group", 1)
    dtype = scope.dtype(weights) or scope.dtype(x)
    shape = scope.shape(weights)
    if shape and shape[1] is not None:
        zeros = build.constant(np.zeros(shape[1] * groups, helper.tensor_dtype_to_np_dtype(dtype)), "bias")
    else:
        channels = build.op("Mul", build.size(weights, 1), build.integers([groups]))
        zeros = build.op("Expand", build.number(0, dtype), channels)
    build.like(node, [x, weights, zeros])


def normalises_too_many_axes(scope: Scope, node: NodeProto) -> bool:
    is_normalisation = is_op(node, "BatchNormalization", "InstanceNormalization") and len(node.output) == 1
    return is_normalisation and _rank(scope, node) > MOST_NORMALISED_AXES


def normalise_at_rank_3(scope: Scope, node: NodeProto, build: Builder) -> None:
    """Normalization(x) becomes Reshape(Normalization(Reshape(x, [N, C, positions])), Shape(x))."""
    x = node.input[0]
    shape = build.op("Shape", x)
    # A size of -1 would be ambiguous in an empty batch.
    positions = build.reduce("ReduceProd", build.slice(shape, [2], [_rank(scope, node)], [0]), [0])
    flat = build.op("Reshape", x, build.op("Concat", build.integers([0, 0]), positions, axis=0))
    build.op("Reshape", build.like(node, [flat, *node.input[1:]]), shape)


def upsamples_a_volume(scope: Scope, node: NodeProto) -> bool:
    return is_op(node, "Upsample") and _rank(scope, node) > 4


def repeats_a_volume(scope: Scope, node: NodeProto) -> bool:
    """Return whether a Tile can replace this Upsample of a volume. The CUDA provider's Tile takes 8 axes at most."""
    scales = repetitions(scope, node) if upsamples_a_volume(scope, node) else None
    return scales is not None and len(scales) + sum(scale > 1 for scale in scales) <= 8


def upsample_by_tiling(scope: Scope, node: NodeProto, build: Builder) -> None:
    """Upsample(x) becomes Reshape(Tile(Unsqueeze(x))), with a new axis behind each one that grows."""
    x = node.input[0]
    scales = repetitions(scope, node) or []
    repeats = [count for scale in scales for count in ([1, scale] if scale > 1 else [1])]
    new_axes = [axis for axis, count in enumerate(repeats) if count > 1]
    tiled = build.op("Tile", build.unsqueeze(x, new_axes), build.integers(repeats))
    batch, *sizes = scope.shape(x) or ()
    if None in sizes or (batch is None and scales[0] > 1):
        build.op("Reshape", tiled, build.op("Mul", build.op("Shape", x), build.integers(scales)))
    else:  # An unknown batch becomes 0, which keeps it.
        build.reshape(tiled, [(size or 0) * scale for size, scale in zip((batch, *sizes), scales, strict=True)])


def has_float16_variance(scope: Scope, node: NodeProto) -> bool:
    """At a batch above 1, the CUDA kernel rounds the variance and epsilon to the type of its input."""
    if not is_op(node, "InstanceNormalization") or scope.dtype(node.input[0]) != TensorProto.FLOAT16:
        return False
    return (scope.shape(node.input[0]) or (None,))[0] != 1


def compute_in_float32(scope: Scope, node: NodeProto, build: Builder) -> None:
    """Op(x) becomes Cast(Op(Cast(x, float32)), float16)."""
    build.cast(build.like(node, [build.cast(name, TensorProto.FLOAT) for name in node.input]), TensorProto.FLOAT16)


def has_computed_weights_and_a_bias(scope: Scope, node: NodeProto) -> bool:
    """The provider transposes constant weights on loading. Loading the bias makes it think that it has."""
    return is_op(node, "Conv") and bool(optional_input(node, 2)) and not scope.is_stored(node.input[1])


def split_off_bias(scope: Scope, node: NodeProto, build: Builder) -> str:
    """Conv(x, w, b) becomes Conv(x, w) + b."""
    rank = (
        len(attribute(node, "kernel_shape", ())) or max(_rank(scope, node), len(scope.shape(node.input[1]) or ())) - 2
    )
    value = build.like(node, node.input[:2], name=scope.name_of(node))
    if (bias := scope.constant(node.input[2])) is None:
        return build.op("Add", value, build.unsqueeze(node.input[2], range(1, rank + 1)), role="bias")
    return build.op("Add", value, build.constant(bias.reshape(-1, *[1] * rank)), role="bias")
