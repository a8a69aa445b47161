"""`subpixel`: a forward Conv computes every phase of the output as extra channels, which are then interleaved."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Polyphase, Windows, flat
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import EmittedLayer, Refusal, Strategy, float_weights, respell
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array


@dataclass(frozen=True)
class ForwardConvolution:
    """The forward convolution. Its output channels are ordered by the layer's channel, then by phase."""

    plans: list[Polyphase]
    weights: Array
    bias: Array | None


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    forward = forward_convolution(layer, windows)
    weights, bias = forward.weights, forward.bias
    phases = math.prod(layer.strides)
    square = layer.rank == 2 and layer.strides[0] == layer.strides[1] > 1
    phase_major = square and layer.group == 1  # Every opset and runtime has this, DepthToSpace's default order.
    if phase_major:
        order = np.arange(len(weights)).reshape(-1, phases).T.ravel()
        weights = weights[order]
        bias = None if bias is None else bias[order]

    inputs = [layer.node.input[0], layer.scope.store(build, layer.node.input[1], weights)]
    if bias is not None:
        inputs.append(layer.scope.store(build, layer.bias, bias))
    pads = flat(tuple(plan.pads for plan in forward.plans))
    value = respell(layer, build, inputs, "Conv", kernel_shape=weights.shape[2:], pads=pads)
    if phase_major or (square and build.opset >= 11):
        build.op("DepthToSpace", value, blocksize=layer.strides[0], mode=None if phase_major else "CRD")
    else:
        interleave(layer, forward, build, value)
    return EmittedLayer(tuple(plan.rest for plan in forward.plans))


def forward_convolution(layer: Layer, windows: Windows) -> ForwardConvolution:
    weights = float_weights(layer)
    bias = layer.scope.constant(layer.bias) if layer.bias else None
    if layer.bias and bias is None:
        raise Refusal("its bias is not constant")
    if layer.rank > 3:
        raise Refusal("it has more than three spatial axes")
    plans = list(map(geometry.polyphase, layer.axes, windows))
    grouped = weights.reshape(layer.group, -1, *weights.shape[1:]).swapaxes(1, 2)  # [group, out, in, taps...]
    by_output = grouped.reshape(-1, *grouped.shape[2:])
    kernel = [plan.kernel for plan in plans]
    result = np.zeros((len(by_output), *layer.strides, by_output.shape[1], *kernel), weights.dtype)
    everything = slice(None)
    for number, tap in enumerate(itertools.product(*map(range, weights.shape[2:]))):
        phase, index = zip(*(plan.slots[position] for plan, position in zip(plans, tap, strict=True)), strict=True)
        result[(everything, *phase, everything, *index)] = by_output.reshape(*by_output.shape[:2], -1)[..., number]
    repeated = None if bias is None else np.repeat(bias, math.prod(layer.strides))
    return ForwardConvolution(plans, result.reshape(-1, by_output.shape[1], *kernel), repeated)


def interleave(layer: Layer, forward: ForwardConvolution, build: Builder, value: str) -> None:
    """Add a DepthToSpace for any rank and strides. Reshape's 0 and -1 cover dynamic sizes, so no Shape is needed."""
    rank = layer.rank
    phases = math.prod(layer.strides)
    if phases == 1:
        return
    channels = len(forward.weights) // phases
    value = build.unsqueeze(value, range(2, rank + 2))
    value = build.reshape(value, [0, channels, *layer.strides, *[0] * rank])
    value = build.transpose(value, [0, 1, *(2 + axis + shift for axis in range(rank) for shift in (rank, 0))])
    sizes = [
        -1 if size is None else (size + plan.pads.begin + plan.pads.end - plan.kernel + 1) * stride
        for size, plan, stride in zip(layer.sizes, forward.plans, layer.strides, strict=True)
    ]
    if sizes.count(-1) <= 1:
        build.reshape(value, [0, channels, *sizes])
        return
    for axis in reversed(range(rank)):  # One Reshape can infer only one size.
        value = build.reshape(value, [0, 0, *[0, 0] * axis, -1, 1, *[0, 0] * (rank - 1 - axis)])
    build.squeeze(value, range(3, 2 + 2 * rank, 2))


STRATEGY = Strategy("forward Conv, phases interleaved", emit)
