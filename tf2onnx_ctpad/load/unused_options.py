"""Options that mean nothing for the kind of source at hand. They get a warning, so that old scripts keep running."""

from __future__ import annotations

from typing import Any

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.errors import warn_no_effect
from tf2onnx_ctpad.load.spec import KINDS, Source
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

_GRAPHS = {"saved-model", "graphdef", "checkpoint"}
_TENSORFLOW = {*_GRAPHS, "keras", "keras object", "function"}
_DESCRIPTIONS = KINDS | {
    "keras object": "a Keras model in memory",
    "function": "a tf.function",
    "onnx": "an ONNX model",
    "reference": "a reference bundle",
}

# Each option maps to its flag, and to the kinds of source that it acts on.
_OPTIONS = {
    "inputs": ("--inputs", {*_GRAPHS, "tflite", "tfjs"}),
    "outputs": ("--outputs", {*_GRAPHS, "tflite", "tfjs"}),
    "shape_override": ("a shape in --inputs", {*_TENSORFLOW, "tflite", "tfjs"}),
    "tag": ("--tag", {"saved-model"}),
    "signature_def": ("--signature_def", {"saved-model"}),
    "concrete_function": ("--concrete_function", {"saved-model"}),
    "use_graph_names": ("--use-graph-names", {"saved-model"}),
    "trust_model": ("--trust-model", {"keras"}),
    "imports": ("--import", {*_TENSORFLOW, "tflite", "tfjs"}),
    "weights": ("--weights", {"keras"}),
    "any_size": ("--any-size", {"keras", "keras object"}),
    "load_op_libraries": ("--load_op_libraries", _TENSORFLOW),
    "ignore_default": ("--ignore_default", {*_TENSORFLOW, "tfjs"}),
    "use_default": ("--use_default", {*_TENSORFLOW, "tfjs"}),
    "output_frozen_graph": ("--output_frozen_graph", _TENSORFLOW),
    "inputs_as_nchw": ("--inputs-as-nchw", set(_DESCRIPTIONS) - {"reference"}),
    "outputs_as_nchw": ("--outputs-as-nchw", set(_DESCRIPTIONS) - {"reference"}),
}


def warn_of_unused_options(source: Source, options: Tf2onnxOptions, frozen_graph_file: PathLike | None = None) -> None:
    values = vars(source.options) | vars(options) | {"output_frozen_graph": frozen_graph_file}
    given = {name for name, value in values.items() if _is_given(value)}
    if "shape_override" in given and source.kind in _TENSORFLOW:
        given.discard("inputs")  # The names are only there to carry the shapes.
    for name, (flag, kinds) in _OPTIONS.items():
        if name in given and source.kind not in kinds:
            warn_no_effect(flag, f"on {_DESCRIPTIONS[source.kind]}")
    if source.kind == "saved-model" and {"signature_def", "concrete_function"} <= given:
        warn_no_effect("--signature_def", "beside --concrete_function")


def _is_given(value: Any) -> bool:
    return value is not None and value is not False and value not in ([], {})  # An index of 0 counts as given.
