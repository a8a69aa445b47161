"""`grow`: zero taps make the pads symmetric, so the layer is one node and nothing is copied."""

from __future__ import annotations

import itertools

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies import crop
from tf2onnx_ctpad.conv_transpose.strategies.interface import EmittedLayer, Refusal, Strategy
from tf2onnx_ctpad.conv_transpose.strategies.zero_taps import emit_with_zero_taps, zero_taps_at_the_ends
from tf2onnx_ctpad.conv_transpose.tail import Tail
from tf2onnx_ctpad.ir.build import Builder


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    taps = [added for added in map(geometry.taps_to_balance, windows, layer.strides, layer.dilations) if added]
    if len(taps) < layer.rank:
        raise Refusal("no number of zero taps balances its pads at this dilation")
    return emit_with_zero_taps(layer, windows, build, taps)


def has_form(layer: Layer, tail: Tail) -> bool:
    # A Slice behind a kernel that we grew is the model's own, however much it looks like our crop.
    return crop.has_form(layer, tail) and (not tail.slices or _was_grown(layer, tail))


def _was_grown(layer: Layer, tail: Tail) -> bool:
    """Return whether the kernel has just the zero taps that this strategy would add if they were taken away."""
    for index, (leading, trailing) in enumerate(zero_taps_at_the_ends(layer)):
        stride, dilation = layer.strides[index], layer.dilations[index]
        own = tail.windows[index] - tail.cropped[index]
        for taps in itertools.product(range(leading + 1), range(trailing + 1)):
            before = own - Window(taps[0] * dilation, taps[1] * dilation)
            if any(taps) and before.begin >= 0 and geometry.taps_to_balance(before, stride, dilation) == taps:
                return True
    return False


STRATEGY = Strategy("symmetric pads", emit, has_form)
