"""The passes over the transposed convolutions themselves."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose import dynamic_window
from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.rewriting import rewrite
from tf2onnx_ctpad.conv_transpose.strategies import explicit, float64, subpixel
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.conv_transpose.tail import read_tail
from tf2onnx_ctpad.conv_transpose.windows import resolve, tensorflow_disagreement
from tf2onnx_ctpad.errors import warn
from tf2onnx_ctpad.ir.nodes import edited
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Goal, Job
from tf2onnx_ctpad.passes.lower.cuda import split_off_bias
from tf2onnx_ctpad.passes.lower.tensorrt import has_dilated_stride


def spell_out_pads(root: Scope, job: Job) -> None:
    """Replace `auto_pad` and `output_shape`. Each time, more of the sizes behind such a layer can be inferred."""
    for layer in read_layers(root):
        if (layer.is_same or layer.output_shape) and (windows := resolve(layer, job.options.match)) is not None:
            _note_respelling(layer, job)
            build = layer.scope.builder(layer.name)
            explicit.emit(layer, windows, build)
            layer.scope.replace(layer.node, build.finish(layer.node.output[0]))


def drop_zero_biases_of_our_op(root: Scope, job: Job) -> None:
    """Drop the bias of zeros that our op carries, since under another strategy it costs a pass over the output."""
    if "kernel" in job.options.strategies:
        return
    for layer in read_layers(root):
        bias = layer.scope.constant(layer.bias) if layer.is_ours and layer.bias else None
        if bias is not None and not bias.any():
            layer.scope.replace(layer.node, [edited(layer.node, layer.node.input[:2])])


def resolve_run_time_windows(root: Scope, job: Job) -> None:
    """Give constant pads to the layers whose window depends on the input size, so that any strategy can take them."""
    for layer in read_layers(root):
        if layer.output_shape:
            _note_respelling(layer, job)
            dynamic_window.rewrite(layer, job.options.match)


def _note_respelling(layer: Layer, job: Job) -> None:
    job.respelled.add(layer.identity)
    job.was_misinferred |= layer.is_same and any(layer.output_padding)
    if job.options.match == "ort" and (disagreement := tensorflow_disagreement(layer)):
        warn(
            f"layer {layer.name!r}: {disagreement}. --match ort keeps that, so the model can differ from "
            "TensorFlow. To get TensorFlow's values, repair the original file without that flag"
        )


def choose_matmul_for_float64(root: Scope, job: Job) -> None:
    if "explicit" in job.options.strategies:  # The user wants the op itself, for a runtime that has it.
        return
    for layer in read_layers(root):
        if layer.dtype == TensorProto.DOUBLE:
            job.special_strategies[layer.identity] = {"subpixel": float64.STRATEGY}


def choose_subpixel_for_dilated_strides(root: Scope, job: Job) -> None:
    for layer in read_layers(root):
        if has_dilated_stride(layer) and "subpixel" in job.options.strategies:
            job.special_strategies[layer.identity] = {"subpixel": subpixel.STRATEGY}


def split_off_biases(root: Scope, job: Job) -> None:
    """ConvTranspose(x, w, b)  ->  ConvTranspose(x, w) + b. The provider takes a second pass for it either way."""
    for layer in read_layers(root):
        if layer.bias and not layer.is_ours:
            build = layer.scope.builder(layer.name)
            split_off_bias(layer.scope, layer.node, build)
            layer.scope.replace(layer.node, build.finish(layer.node.output[0]))


def apply_strategy(root: Scope, job: Job) -> None:
    job.outcomes = [_apply(layer, job) for layer in read_layers(root)]


def apply_strategy_inside_extensions(root: Scope, job: Job) -> None:
    """Try again on a layer that was refused because it extends its output, now that a Pad does that for it."""
    refused = {
        (outcome.place, outcome.name): index
        for index, outcome in enumerate(job.outcomes)
        if outcome.refusal and outcome.is_extended
    }
    if not refused:
        return
    for layer in read_layers(root):
        if layer.identity in refused:
            first = job.outcomes[refused[layer.identity]]
            second = _apply(layer, job)
            if second.refusal is None:
                job.outcomes[refused[layer.identity]] = replace(
                    second, pads=first.pads, is_extended=True, has_slice=first.has_slice
                )


def _apply(layer: Layer, job: Job) -> LayerOutcome:
    options = job.options
    chosen = {name: STRATEGIES[name]() for name in options.strategies}
    windows = resolve(layer, options.match)
    assert windows is not None  # resolve_run_time_windows has respelled the others.
    tail = read_tail(layer, windows, any_slice=options.goal != Goal.FIX)
    outcome = rewrite(layer, tail, job.special_strategies.get(layer.identity, chosen))
    was_rewritten = outcome.was_rewritten or layer.identity in job.respelled
    return replace(outcome, was_rewritten=was_rewritten, folded_nodes=job.folded_nodes[layer.identity])
