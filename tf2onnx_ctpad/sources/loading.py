"""Opening any source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad.sources import functions, graphs, keras_files, lite
from tf2onnx_ctpad.sources.opened import OpenedSource
from tf2onnx_ctpad.sources.spec import SourceSpec
from tf2onnx_ctpad_handlers.driver import calling_tf2onnx
from tf2onnx_ctpad_handlers.freezing import FrozenGraph


def open_source(source: SourceSpec, hints: tuple[Sequence[str], Sequence[str]] = ((), ())) -> OpenedSource:
    with calling_tf2onnx(f"load {source.path}"):
        if source.kind == "saved-model":
            return functions.open_saved_model(source)
        if source.kind == "keras":
            with tf.device("/cpu:0"):
                model = keras_files.load(source.path, source.trust_model)
            return functions.open_keras(model, large_model=source.large_model)
        if source.kind == "tflite":
            return lite.open_tflite(source)
        if source.kind == "tfjs":
            arguments = {"tfjs_path": str(source.path)}
            return OpenedSource(
                FrozenGraph(str(source.path), None, source.inputs, source.outputs, arguments=arguments), _no_tfjs
            )
        return graphs.open_graph(source, hints)


def open_object(model: Any) -> OpenedSource:
    """A Keras model or a `tf.function` that is already in memory."""
    with calling_tf2onnx("trace the model"):
        if hasattr(model, "layers"):
            return functions.open_keras(model)
        if hasattr(model, "input_signature"):
            return functions.open_function(model)
    raise CtpadError(f"expected a path, a ModelProto, a Keras model or a tf.function, not {type(model).__name__}")


def _no_tfjs() -> Runnable:
    raise CtpadError("TensorFlow cannot run a TensorFlow.js model. Check against the model that it was made from")
