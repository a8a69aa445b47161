"""`grow`: zero taps make the pads symmetric, so the layer is one node and nothing is copied."""

from __future__ import annotations

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies import crop
from tf2onnx_ctpad.conv_transpose.strategies.interface import EmittedLayer, Refusal, Strategy
from tf2onnx_ctpad.conv_transpose.strategies.zero_taps import emit_with_zero_taps, has_zero_taps
from tf2onnx_ctpad.conv_transpose.tail import Tail
from tf2onnx_ctpad.graph.build import Builder


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    taps = [added for added in map(geometry.taps_to_balance, windows, layer.strides, layer.dilations) if added]
    if len(taps) < layer.rank:
        raise Refusal("no number of zero taps balances its pads at this dilation")
    return emit_with_zero_taps(layer, windows, build, taps)


def has_form(layer: Layer, tail: Tail) -> bool:
    # A Slice behind a kernel that we grew is the model's own, however much it looks like our crop.
    return crop.has_form(layer, tail) and (not tail.slices or has_zero_taps(layer))


STRATEGY = Strategy("symmetric pads", emit, has_form)
