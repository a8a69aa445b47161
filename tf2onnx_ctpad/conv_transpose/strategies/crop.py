"""`crop`: symmetric pads, then one Slice for whatever `output_padding` cannot absorb. It takes every layer."""

from __future__ import annotations

from contextlib import suppress

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import (
    EmittedLayer,
    Refusal,
    Strategy,
    conv_transpose,
    symmetric_form,
)
from tf2onnx_ctpad.conv_transpose.strategies.zero_taps import emit_with_zero_taps
from tf2onnx_ctpad.conv_transpose.tail import Tail
from tf2onnx_ctpad.ir.build import Builder


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    pads, extras, rest = symmetric_form(layer, windows)
    if all(map(geometry.is_pads, windows, layer.strides)):
        conv_transpose(layer, build, list(layer.node.input), pads, extras, layer.kernel)
        return EmittedLayer(rest)

    if layer.is_quantized:  # A Pad would split the quantized group, and zero taps are exact for integers.
        with suppress(Refusal):
            taps = list(map(geometry.taps_to_reach, windows, layer.strides, layer.dilations))
            return emit_with_zero_taps(layer, windows, build, taps)

    # The added positions hold the bias alone, so the bias goes on after the padding.
    value = conv_transpose(layer, build, list(layer.node.input[:2]), pads, extras, layer.kernel)
    value = build.pad(value, [0, 0, *(max(-w.begin, 0) for w in rest), 0, 0, *(max(-w.end, 0) for w in rest)], "extend")
    if layer.bias:
        build.op("Add", value, build.unsqueeze(layer.bias, range(1, layer.rank + 1)))
    return EmittedLayer(tuple(Window(max(w.begin, 0), max(w.end, 0)) for w in rest), is_extended=True)


def has_form(layer: Layer, tail: Tail) -> bool:
    return layer.is_explicit and layer.is_symmetric and not layer.is_ours


STRATEGY = Strategy("symmetric pads", emit, has_form)
