"""`grow`: zero taps make the pads symmetric, so the layer is one node and nothing is copied."""

from __future__ import annotations

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.layer import Layer, Windows
from tf2onnx_ctpad.conv_transpose.strategies.interface import EmittedLayer, Refusal
from tf2onnx_ctpad.conv_transpose.strategies.zero_taps import emit_with_zero_taps
from tf2onnx_ctpad.graph.build import Builder


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    taps = [added for added in map(geometry.taps_to_balance, windows, layer.strides, layer.dilations) if added]
    if len(taps) < layer.rank:
        raise Refusal("no number of zero taps balances its pads at this dilation")
    return emit_with_zero_taps(layer, windows, build, taps)
