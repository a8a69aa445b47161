"""Adding zero taps around a kernel, which moves the window without changing a finite result."""

from __future__ import annotations

import numpy as np

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import (
    EmittedLayer,
    Refusal,
    conv_transpose,
    float_weights,
    symmetric_form,
)
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, attribute, edited, optional_input

Taps = list[tuple[int, int]]


def emit_with_zero_taps(layer: Layer, windows: Windows, build: Builder, taps: Taps) -> EmittedLayer:
    inputs = list(layer.node.input)
    grown = None
    if any(map(any, taps)):
        if layer.is_quantized:
            inputs[1] = _grow_quantized(layer, build, taps)
        else:
            inputs[1] = layer.scope.store(build, inputs[1], np.pad(float_weights(layer), [(0, 0), (0, 0), *taps]))
        grown = tuple(axis.kernel + sum(added) for axis, added in zip(layer.axes, taps, strict=True))
    pads, extras, rest = symmetric_form(layer, tuple(map(geometry.with_taps, windows, layer.dilations, taps)))
    conv_transpose(layer, build, inputs, pads, extras, grown or layer.kernel)
    return EmittedLayer(rest, grown)


def zero_taps_at_the_ends(layer: Layer) -> Taps:
    """Return how many all-zero taps the kernel begins and ends with on each axis, or [] if that cannot be read."""
    try:
        weights, zero = _quantized_weights(layer) if layer.is_quantized else (float_weights(layer), np.array(0))
    except Refusal:
        return []
    used = np.argwhere((weights != zero).any(axis=(0, 1)))
    if not used.size:
        return []
    return [(int(taps.min()), size - 1 - int(taps.max())) for taps, size in zip(used.T, weights.shape[2:], strict=True)]


def _quantized_weights(layer: Layer) -> tuple[Array, Array]:
    """Return the stored integers, and their zero point in a shape that broadcasts against them."""
    scope = layer.scope
    dequantize = scope.producer(layer.node.input[1])
    assert dequantize is not None
    weights = scope.constant(dequantize.input[0])
    zero_name = optional_input(dequantize, 2)
    zero = scope.constant(zero_name) if zero_name else np.array(0)
    if weights is None or zero is None or weights.dtype.kind not in "iu":
        raise Refusal("its quantized weights are not constant integers")
    axis = attribute(dequantize, "axis", 1) % weights.ndim
    scale_shape = scope.shape(dequantize.input[1])
    if scale_shape not in ((), (1,)) and (axis > 1 or attribute(dequantize, "block_size", 0)):
        raise Refusal("its weights are quantized in blocks or along a kernel axis")
    return weights, zero.reshape([-1 if index == axis else 1 for index in range(weights.ndim)])


def _grow_quantized(layer: Layer, build: Builder, taps: Taps) -> str:
    weights, zero = _quantized_weights(layer)
    widths = [(0, 0), (0, 0), *taps]
    is_original = np.pad(np.ones(weights.shape, bool), widths)
    grown = np.where(is_original, np.pad(weights, widths), zero).astype(weights.dtype)
    dequantize = layer.scope.producer(layer.node.input[1])
    assert dequantize is not None
    copy = edited(dequantize)
    copy.name = build.name("dequantize")
    return build.like(copy, [build.constant(grown, "weights"), *dequantize.input[1:]])
