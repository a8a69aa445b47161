"""Opening any source."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.load import functions, graphs, keras_files, keras_models, lite
from tf2onnx_ctpad.load.opened import OpenedSource
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceObject
from tf2onnx_ctpad.load.switches import for_inference, with_fixed_inputs
from tf2onnx_ctpad.load.user_code import run_imports
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad_handlers.driver import calling_tf2onnx
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph
from tf2onnx_ctpad_handlers.logs import warnings_passed_on


def load(source: Source, hints: graphs.NameHints) -> OpenedSource:
    for library in source.options.load_op_libraries or ():
        try:
            tf.load_op_library(str(Path(library).resolve()))
        except tf.errors.OpError as error:
            raise CtpadError(f"cannot load the op library {library}: {summary(error)}") from error
    is_object = isinstance(source, SourceObject)
    with calling_tf2onnx("trace the model" if is_object else f"load {source.name}"), warnings_passed_on():
        opened = _open_object(source) if isinstance(source, SourceObject) else _open_file(source, hints)
        frozen = opened.frozen
        if opened.fixed:  # A TF1 graph has had its inputs fixed before it was frozen.
            return opened
        if frozen.graph_def is not None and not opened.for_inference:
            opened = replace(opened, for_inference=for_inference(frozen.graph_def, frozen.renames))
        return with_fixed_inputs(opened, source.options.values) if source.options.values else opened


def _open_file(source: SourceFile, hints: graphs.NameHints) -> OpenedSource:
    options = source.options
    if source.kind == "keras":
        with tf.device("/cpu:0"):
            model = keras_files.load(source.path, options)
        return keras_models.open_keras(model, None, options)
    run_imports(options.imports or ())  # Such code can register the ops that a graph uses.
    if source.kind == "saved-model":
        return graphs.open_with_switches(source) or functions.open_saved_model(source)
    if source.kind == "tflite":
        return lite.open_tflite(source)
    if source.kind == "tfjs":
        frozen = FrozenGraph(source.name, None, options.inputs, options.outputs, arguments={"tfjs_path": source.name})
        return OpenedSource(frozen, _no_tfjs)
    return graphs.open_graph_file(source, hints)


def _open_object(source: SourceObject) -> OpenedSource:
    if source.kind == "keras object":
        return keras_models.open_keras(source.model, source.signature, source.options)
    if source.kind == "function":
        return functions.open_function(source.model, source.signature, source.options.state_as_io)
    return graphs.open_graph_def(source)


def _no_tfjs() -> Runnable:
    raise CtpadError("TensorFlow cannot run a TensorFlow.js model. Check against the model that it was made from")
