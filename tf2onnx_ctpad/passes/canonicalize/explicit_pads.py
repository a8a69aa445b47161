"""Giving each transposed convolution explicit pads, in place of `auto_pad` and `output_shape`."""

from __future__ import annotations

from tf2onnx_ctpad.conv_transpose import dynamic_window
from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers
from tf2onnx_ctpad.conv_transpose.strategies import explicit
from tf2onnx_ctpad.conv_transpose.windows import resolve, tensorflow_disagreement
from tf2onnx_ctpad.errors import warn
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job


def spell_out_pads(root: Scope, job: Job) -> None:
    """Each sweep lets more of the sizes behind such a layer be inferred."""
    for layer in read_layers(root):
        if (layer.is_same or layer.output_shape) and (windows := resolve(layer, job.match)) is not None:
            _note_respelling(layer, job)
            build = layer.scope.builder(layer.name)
            explicit.emit(layer, windows, build)
            layer.scope.replace(layer.node, build.finish(layer.node.output[0]))


def resolve_run_time_windows(root: Scope, job: Job) -> None:
    """Give constant pads to the layers whose window depends on the input size, so that any strategy can take them."""
    for layer in read_layers(root):
        if layer.output_shape:
            _note_respelling(layer, job)
            dynamic_window.rewrite(layer, job.match)


def _note_respelling(layer: Layer, job: Job) -> None:
    job.respelled.add(layer.identity)
    job.was_misinferred |= layer.is_same and any(layer.output_padding)
    if job.match == "ort" and (disagreement := tensorflow_disagreement(layer)):
        warn(
            f"layer {layer.name!r}: {disagreement}. --match ort keeps that, so the model can differ from "
            "TensorFlow. To get TensorFlow's values, repair the original file without that flag"
        )
