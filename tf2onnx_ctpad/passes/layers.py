"""The passes over the transposed convolutions themselves."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose import dynamic_window
from tf2onnx_ctpad.conv_transpose.layer import read_layers
from tf2onnx_ctpad.conv_transpose.rewriting import rewrite
from tf2onnx_ctpad.conv_transpose.strategies import float64
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.conv_transpose.tail import read_tail
from tf2onnx_ctpad.conv_transpose.windows import resolve, tensorflow_disagreement
from tf2onnx_ctpad.errors import warn
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.passes.job import Goal, Job


def resolve_run_time_windows(root: Scope, job: Job) -> None:
    """Give constant pads to the layers whose window depends on the input size, so that any strategy can take them."""
    match = job.options.match
    for layer in read_layers(root):
        if match == "ort" and (disagreement := tensorflow_disagreement(layer)):
            warn(
                f"layer {layer.name!r}: {disagreement}. Today's onnxruntime result was kept, so the model can "
                "differ from TensorFlow. To restore TensorFlow's, repair the original file with --match tensorflow"
            )
        if resolve(layer, match) is None:
            dynamic_window.rewrite(layer, match)


def choose_matmul_for_float64(root: Scope, job: Job) -> None:
    if job.options.strategy == "explicit":  # the user wants the op itself, for a runtime that has it
        return
    for layer in read_layers(root):
        if layer.dtype == TensorProto.DOUBLE:
            job.special_strategies[layer.identity] = "subpixel", float64.STRATEGY


def apply_strategy(root: Scope, job: Job) -> None:
    options = job.options
    chosen = options.strategy, STRATEGIES[options.strategy]()
    for layer in read_layers(root):
        windows = resolve(layer, options.match)
        assert windows is not None  # resolve_run_time_windows has respelled the others
        tail = read_tail(layer, windows, any_slice=options.goal != Goal.FIX)
        outcome = rewrite(layer, tail, *job.special_strategies.get(layer.identity, chosen))
        job.outcomes.append(replace(outcome, folded_nodes=job.folded_nodes[layer.identity]))
