"""`explicit`: the pads as they are, for runtimes that take asymmetric ones. The CUDA provider does not."""

from __future__ import annotations

from tf2onnx_ctpad.conv_transpose.geometry import Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import EmittedLayer, Strategy, conv_transpose, explicit_form
from tf2onnx_ctpad.conv_transpose.tail import Tail
from tf2onnx_ctpad.ir.build import Builder


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    pads, extras = explicit_form(layer, windows)
    conv_transpose(layer, build, list(layer.node.input), pads, extras, layer.kernel)
    return EmittedLayer()


def has_form(layer: Layer, tail: Tail) -> bool:
    return layer.is_explicit and not layer.is_ours and not tail.slices


STRATEGY = Strategy("explicit pads", emit, has_form)
