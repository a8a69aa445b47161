"""Folding per-channel constants and BatchNormalization into the weights and bias of the layer before them.

    Add(Mul(Conv(x, w, b), scale), shift)  ->  Conv(x, w * scale, b * scale + shift)

A step is folded only where that is exact up to rounding: the value has one consumer, the operand is the same at every
position of a channel, nothing is quantized, and the new weights fit their type.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.conv_transpose.layer import read_layers
from tf2onnx_ctpad.ir.nodes import Array, attribute, edited, is_op, is_transposed_convolution, label, optional_input
from tf2onnx_ctpad.ir.operands import sliced_axes
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.fourier_layers import is_fourier_layer
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.targets import Feature


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, for each channel."""

    scale: Array
    shift: Array

    def then(self, step: Affine) -> Affine:
        return Affine(self.scale * step.scale, self.shift * step.scale + step.shift)


Chain = list[tuple[NodeProto, Affine | None]]
_FLOAT_TYPES: dict[int, Any] = {
    TensorProto.FLOAT16: np.float16,
    TensorProto.FLOAT: np.float32,
    TensorProto.DOUBLE: np.float64,
}


def fold_into_layers(root: Scope, job: Job) -> None:
    for layer in read_layers(root):
        job.folded_nodes[layer.identity] = _fold(
            layer.scope, layer.node, keeps_bias_apart=job.options.has(Feature.BIAS_APART)
        )


def fold_into_forward_convolutions(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if is_op(node, "Conv"):
            _fold(scope, node)


def fold_into_dense_layers(root: Scope, job: Job) -> None:
    """(x @ w + b) * scale + shift  ->  x @ (w * scale) + (b * scale + shift), which is batch normalisation's form."""
    for scope, node in root.walk():
        if not is_op(node, "MatMul") or scope.dtype(node.input[1]) != TensorProto.FLOAT:
            continue
        shape, rank = scope.shape(node.input[1]) or (), len(scope.shape(node.output[0]) or ())
        if len(shape) != 2 or not shape[0] or not (channels := shape[1]) or rank < 2:
            continue
        chain = list(takewhile(lambda link: link[1], _chain(scope, node.output[0], channels, rank, rank - 1)))
        weights = scope.constant(node.input[1]) if any(step and np.ptp(step.scale) for _, step in chain) else None
        if weights is None or is_fourier_layer(scope, node):  # Scaled, it might no longer be known as one.
            continue
        nothing = Affine(np.ones(channels), np.zeros(channels))
        chain, total = _part_that_fits(chain, nothing, _by_channel(weights.T, 1, False), np.float32)
        if np.ptp(total.scale):
            build = scope.builder(label(node))
            scaled = scope.store(build, node.input[1], (weights * total.scale).astype(np.float32))
            value = build.like(node, [node.input[0], scaled])
            if total.shift.any():
                build.op("Add", value, build.constant(total.shift.astype(np.float32), "bias"))
            scope.replace(node, build.finish(chain[-1][0].output[0]))
            for follower, _ in chain:
                scope.replace(follower, [])


def _fold(scope: Scope, node: NodeProto, keeps_bias_apart: bool = False) -> int:
    """Fold what follows `node`, a transposed or forward convolution. Return how many nodes were folded away."""
    weights_name, bias_name = node.input[1], optional_input(node, 2)
    shape = scope.shape(weights_name)
    bias = scope.constant(bias_name) if bias_name else np.zeros(1)
    dtype = _FLOAT_TYPES.get(scope.dtype(weights_name))
    if bias is None or dtype is None or not shape or len(shape) < 3 or not shape[0] or not shape[1]:
        return 0
    is_transposed = is_transposed_convolution(node)
    channels = shape[1] * attribute(node, "group", 1) if is_transposed else shape[0]
    quantized = is_op(scope.producer(weights_name), "DequantizeLinear")
    # A quantized forward convolution may take a bias, and nothing more: its weights are not constant to us.
    chain = [] if quantized and (is_transposed or bias_name) else _chain(scope, node.output[0], channels, len(shape))
    weights = scope.constant(weights_name) if any(step for _, step in chain) else None  # Reading them takes time.
    by_channel = None if weights is None else _by_channel(weights, attribute(node, "group", 1), is_transposed)
    chain, total = _part_that_fits(chain, Affine(np.ones(channels), np.zeros(channels) + bias), by_channel, dtype)
    if keeps_bias_apart and not bias_name and [link.op_type for link, step in chain if step] == ["Add"]:
        return 0  # A later pass would only take it out again.

    inputs = list(node.input[:2])
    build = scope.builder(label(node))
    if weights is not None and by_channel is not None and (total.scale != 1).any():
        scaled = by_channel * total.scale.reshape(len(by_channel), 1, -1, 1)
        inputs[1] = scope.store(build, weights_name, scaled.astype(dtype).reshape(weights.shape))
    if total.shift.any():  # A bias of zeros only costs time.
        inputs.append(scope.store(build, bias_name, total.shift.astype(dtype)) if chain else bias_name)
    if not chain and inputs == list(node.input):
        return 0

    carrier = edited(node, inputs)
    carrier.name = scope.name_of(node)
    scope.replace(node, [*build.nodes, carrier])
    for follower, step in chain:
        if step:
            carrier.output[0] = follower.output[0]
            scope.replace(follower, [])
        else:
            carrier = edited(follower)
            scope.replace(follower, [carrier])
    return sum(1 for _, step in chain if step)


def _part_that_fits(chain: Chain, total: Affine, by_channel: Array | None, dtype: Any) -> tuple[Chain, Affine]:
    """Return the chain up to the last step that the weights' type can hold, and its effect after `total`."""
    peaks = None if by_channel is None else np.abs(by_channel).max(axis=(1, 3)).ravel().astype(np.float64)
    length = 0
    for index, (_, step) in enumerate(chain):
        if step:
            with np.errstate(all="ignore"):
                if not _fits(total.then(step), peaks, dtype):
                    break
            total = total.then(step)
            length = index + 1
    return chain[:length], total


def _by_channel(weights: Array, groups: int, transposed: bool) -> Array:
    """Return a view with four axes, of which the first and the third together number the output channels."""
    if transposed:
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return weights.reshape(1, 1, len(weights), -1)


def _fits(total: Affine, peaks: Array | None, dtype: Any) -> bool:
    limits = np.finfo(dtype)
    if not (np.abs(total.shift) <= limits.max).all():
        return False
    if peaks is None:
        return bool((total.scale == 1).all())  # Computed weights cannot be scaled, but the bias can still shift.
    scaled = peaks * np.abs(total.scale)
    # Subnormal weights have lost digits, which matters when they are the largest of their channel.
    return bool(((scaled <= limits.max) & ((scaled >= np.minimum(limits.tiny, peaks)) | (scaled == 0))).all())


def _chain(scope: Scope, value: str, channels: int, rank: int, axis: int = 1) -> Chain:
    """Return the per-channel steps that follow `value`, and the spatial crops between them, which have no step."""
    chain: Chain = []
    while (node := scope.sole_consumer(value)) is not None:
        sliced = sliced_axes(scope, node, rank)
        if sliced is not None and axis not in sliced and node.input[0] == value:
            chain.append((node, None))
        elif step := affine_step(scope, node, value, channels, rank, axis):
            chain.append((node, step))
        else:
            break
        value = node.output[0]
    return chain


def affine_step(scope: Scope, node: NodeProto, value: str, channels: int, rank: int, axis: int = 1) -> Affine | None:
    """Return what `node` does to `value`, if that is the same at every position of each channel."""
    if is_op(node, "BatchNormalization"):
        return _batch_normalization(scope, node, channels) if node.input[0] == value and axis == 1 else None
    if not is_op(node, "Add", "Sub", "Mul", "Div") or value not in node.input:
        return None
    is_first = node.input[0] == value
    name = node.input[1 if is_first else 0]
    shape = scope.shape(name)
    if shape is None or len(shape) > rank:
        return None
    others = [*(1,) * (rank - len(shape)), *shape]
    along_channels = others.pop(axis)
    if set(others) != {1} or along_channels not in (1, channels) or (constant := scope.constant(name)) is None:
        return None
    operand = constant.astype(np.float64).ravel()
    one, zero = np.ones(1), np.zeros(1)
    if node.op_type == "Add":
        return Affine(one, operand)
    if node.op_type == "Sub":
        return Affine(one, -operand) if is_first else Affine(-one, operand)
    if node.op_type == "Mul":
        return Affine(operand, zero)
    return Affine(1 / operand, zero) if is_first and operand.all() else None


def _batch_normalization(scope: Scope, node: NodeProto, channels: int) -> Affine | None:
    if any(node.output[1:]) or attribute(node, "training_mode", 0):
        return None
    constants = (scope.constant(name) for name in node.input[1:])
    operands = [value.astype(np.float64) for value in constants if value is not None and value.shape == (channels,)]
    if len(operands) != 4:
        return None
    gamma, beta, mean, variance = operands
    with np.errstate(all="ignore"):  # A result that is not finite is refused later.
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return Affine(scale, beta - mean * scale)
