"""Giving each transposed convolution the form that its target runs best."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.rewriting import rewrite
from tf2onnx_ctpad.conv_transpose.strategies import float64, subpixel
from tf2onnx_ctpad.conv_transpose.strategies.interface import Strategy
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.conv_transpose.tail import read_tail
from tf2onnx_ctpad.conv_transpose.windows import resolve
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.fuse.scales import fold_into
from tf2onnx_ctpad.passes.job import Goal, Lowering
from tf2onnx_ctpad.passes.lower import cuda
from tf2onnx_ctpad.passes.lower.tensorrt import has_dilated_stride
from tf2onnx_ctpad.shapes.traits import Kind
from tf2onnx_ctpad.targets import Feature


def fuse_biases(root: Scope, job: Lowering) -> None:
    """ConvTranspose(x, w) + b  ->  ConvTranspose(x, w, b)"""
    for layer in () if job.has(Feature.BIAS_APART) else read_layers(root):
        job.folded_nodes[layer.identity] += fold_into(Node(layer.scope, layer.node), takes_bias=True)


@rule(P.ConvTranspose("x", "w", "b"))
def split_off_bias(op: Ops, node: Node, b: Value) -> str | None:
    """The reverse, for a layer that came with a bias. The provider takes a second pass for it either way."""
    return cuda.split_off_bias(node.scope, node.proto, op) if b else None


@rule(P[Kind.TRANSPOSED_CONVOLUTION]("x", "w", P.constant("b")))
def drop_zero_bias_of_our_op(op: Ops, node: Node, x: Value, w: Value, b: Value, job: Lowering) -> str | None:
    """Under another strategy, the zeros that our op carries would cost a pass over the output."""
    bias = None if node.is_op("ConvTranspose") or "kernel" in job.strategies else b.constant
    return op.like(node.proto, [x, w]) if bias is not None and not bias.any() else None


def apply_strategy(root: Scope, job: Lowering) -> None:
    job.outcomes = [_apply(layer, job) for layer in read_layers(root)]


def apply_strategy_inside_extensions(root: Scope, job: Lowering) -> None:
    """Try again on a layer that was refused because it extends its output, now that a Pad does that for it."""
    refused = {
        (outcome.place, outcome.name): index
        for index, outcome in enumerate(job.outcomes)
        if outcome.refusal and outcome.is_extended
    }
    for layer in read_layers(root) if refused else ():
        if layer.identity in refused and (second := _apply(layer, job)).refusal is None:
            first = job.outcomes[refused[layer.identity]]
            job.outcomes[refused[layer.identity]] = replace(
                second, pads=first.pads, is_extended=True, has_slice=first.has_slice
            )


def _choices(layer: Layer, job: Lowering) -> dict[str, Strategy]:
    if job.has(Feature.TENSORRT) and has_dilated_stride(layer) and "subpixel" in job.strategies:
        return {"subpixel": subpixel.STRATEGY}
    # With `explicit`, the user wants the op itself, for a runtime that has it.
    if layer.dtype == TensorProto.DOUBLE and job.goal is Goal.CONVERT and "explicit" not in job.strategies:
        return {"subpixel": float64.STRATEGY}
    return {name: STRATEGIES[name]() for name in job.strategies}


def _apply(layer: Layer, job: Lowering) -> LayerOutcome:
    windows = resolve(layer, job.match)
    assert windows is not None  # resolve_run_time_windows has respelled the others.
    outcome = rewrite(layer, read_tail(layer, windows, any_slice=job.goal != Goal.FIX), _choices(layer, job))
    was_rewritten = outcome.was_rewritten or layer.identity in job.respelled
    return replace(outcome, was_rewritten=was_rewritten, folded_nodes=job.folded_nodes[layer.identity])
