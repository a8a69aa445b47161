"""Applying one strategy to one layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tf2onnx_ctpad.conv_transpose.geometry import Window, flat
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.strategies.interface import Refusal, Strategy
from tf2onnx_ctpad.conv_transpose.strategies.registry import DEFAULT, STRATEGIES
from tf2onnx_ctpad.conv_transpose.tail import Tail, attach_tail
from tf2onnx_ctpad.ir.nodes import attribute


def rewrite(layer: Layer, tail: Tail, choices: Mapping[str, Strategy]) -> LayerOutcome:
    """Queue the edits that give `layer` the form of the first of `choices` that takes it, or else the default form."""
    asked, refusal = next(iter(choices)), None
    for name, strategy in choices.items():
        try:
            return replace(_apply(layer, tail, name, strategy), asked=asked, refusal=refusal)
        except Refusal as reason:
            refusal = refusal or str(reason)
    return replace(_apply(layer, tail, DEFAULT, STRATEGIES[DEFAULT]()), asked=asked, refusal=refusal)


def _apply(layer: Layer, tail: Tail, name: str, strategy: Strategy) -> LayerOutcome:
    pads = None if tail.is_cut_at_run_time else flat(tail.windows)
    outcome = LayerOutcome(layer.name, layer.scope.place, pads, asked=name, applied=name, form=strategy.form)
    if not tail.has_foreign_slice and strategy.has_form(layer, tail):
        return replace(
            outcome,
            was_rewritten=False,
            has_slice=bool(tail.slices),
            has_output_padding=any(layer.output_padding),
        )

    build = layer.scope.builder(layer.name)
    emitted = strategy.emit(layer, tail.windows, build)
    has_output_padding = any(any(attribute(node, "output_padding", ())) for node in build.nodes)
    attach_tail(layer, tail, build, emitted.rest)
    if emitted.result_type:
        layer.scope.declare(build.nodes[-1].output[0], emitted.result_type)
    return replace(
        outcome,
        has_slice=any(rest != Window() for rest in emitted.rest),
        has_output_padding=has_output_padding,
        is_extended=emitted.is_extended,
        grown_kernel=emitted.grown_kernel,
    )
