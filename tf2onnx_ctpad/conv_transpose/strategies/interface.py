"""What a strategy is, and the pieces that strategies share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, TypeProto

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows, flat
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.tail import Tail
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array


class Refusal(Exception):
    """A strategy cannot take this layer, which then gets `crop`. It is raised before anything is changed."""


@dataclass(frozen=True)
class EmittedLayer:
    """The builder's last node holds the layer's result, except that `rest` must still be cropped from it."""

    rest: Windows = ()
    grown_kernel: tuple[int, ...] | None = None  # The kernel's size with zero taps, if any were added.
    is_extended: bool = False  # Whether a Pad extends the output.
    result_type: TypeProto | None = None  # The type to record, for a node that runtimes cannot infer.


@dataclass(frozen=True)
class Strategy:
    form: str  # What a layer has afterwards, in a few words for the report.
    emit: Callable[[Layer, Windows, Builder], EmittedLayer]
    # This tells whether a layer already has the form. Leaving it alone makes a second run change nothing.
    has_form: Callable[[Layer, Tail], bool] = lambda layer, tail: False


def respell(layer: Layer, build: Builder, inputs: list[str], op_type: str, domain: str = "", **attributes: Any) -> str:
    """Add the layer's node as `op_type`, keeping its name and notes but only the attributes that we pass."""
    node = NodeProto()
    node.CopyFrom(layer.node)
    node.name = layer.name
    node.op_type, node.domain = op_type, domain
    del node.attribute[:]
    return build.like(node, inputs[:2] + [name for name in inputs[2:] if name], group=layer.group, **attributes)


def conv_transpose(
    layer: Layer, build: Builder, inputs: list[str], pads: Windows, extras: list[int], kernel: tuple[int, ...] | None
) -> str:
    return respell(
        layer,
        build,
        inputs,
        "ConvTranspose",
        kernel_shape=kernel,
        strides=layer.strides,
        dilations=layer.dilations,
        pads=flat(pads),
        output_padding=extras if any(extras) else None,
    )


def symmetric_form(layer: Layer, windows: Windows) -> tuple[Windows, list[int], Windows]:
    """Return equal pads, the output_padding to go with them, and what is still to be cropped or extended."""
    forms = list(map(geometry.symmetric, windows, layer.strides))
    pads = tuple(Window(form.pad, form.pad) for form in forms)
    return pads, [form.output_padding for form in forms], tuple(form.rest for form in forms)


def explicit_form(layer: Layer, windows: Windows) -> tuple[Windows, list[int]]:
    if not all(map(geometry.is_pads, windows, layer.strides)):
        raise Refusal("its output extends further than pads can say")
    return tuple(Window(w.begin, max(w.end, 0)) for w in windows), [max(-window.end, 0) for window in windows]


def float_weights(layer: Layer) -> Array:
    if layer.is_quantized:
        raise Refusal("its weights are quantized")
    weights = layer.scope.constant(layer.node.input[1])
    if weights is None:
        raise Refusal("its weights are not constant")
    return weights
