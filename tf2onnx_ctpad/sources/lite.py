"""TFLite models, run by TFLite's own interpreter."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, LayerTrace, Runnable, follow
from tf2onnx_ctpad.sources.opened import OpenedSource
from tf2onnx_ctpad.sources.spec import SourceFile
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph, tflite_links

_DATA_INPUT = {"TRANSPOSE_CONV": 2, "CONV_3D_TRANSPOSE": 2, "Convolution2DTransposeBias": 0}
_FOLDABLE = {"ADD", "SUB", "MUL", "DIV", "SQUEEZE", "RESHAPE", "STRIDED_SLICE", "SLICE"}


def open_tflite(source: SourceFile) -> OpenedSource:
    frozen = FrozenGraph(
        source.path.stem,
        None,
        source.options.inputs,
        source.options.outputs,
        arguments={"tflite_path": str(source.path)},
    )
    return OpenedSource(frozen, lambda: _runnable(source))


def _runnable(source: SourceFile) -> Runnable:
    content = source.path.read_bytes()
    probe = tf.lite.Interpreter(model_content=content)
    details = {item["name"]: item for item in probe.get_tensor_details()}
    inputs = {item["name"]: item for item in probe.get_input_details()}
    ends = [item["name"] for item in probe.get_output_details()]
    if unknown := set(source.options.inputs or ()) - set(inputs) or set(source.options.outputs or ()) - set(details):
        raise CtpadError(f"TFLite cannot run {source.path} from or to {', '.join(sorted(unknown))}")

    def fetch(names: list[str], feed: Feed) -> list[Array]:
        interpreter = tf.lite.Interpreter(
            model_content=content, experimental_preserve_all_tensors=bool(set(names) - set(ends))
        )
        for name, value in feed.items():
            interpreter.resize_tensor_input(inputs[name]["index"], value.shape)
        interpreter.allocate_tensors()
        for name, value in feed.items():
            interpreter.set_tensor(inputs[name]["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(details[name]["index"]) for name in names]

    def trace(feed: Feed) -> list[LayerTrace]:
        links, next_steps = tflite_links(str(source.path)), defaultdict(list)
        for op, reads, result in links:
            for name in reads if op in _FOLDABLE else ():
                next_steps[name].append(result)
        layers = [
            (reads[_DATA_INPUT[op]], follow(result, next_steps)) for op, reads, result in links if op in _DATA_INPUT
        ]
        names = [name for data, chain in layers for name in (data, *chain)]
        values = {name: _real(details[name], value) for name, value in zip(names, fetch(names, feed), strict=True)}
        return [LayerTrace(tuple(chain), values[data], tuple(values[name] for name in chain)) for data, chain in layers]

    described = [
        InputSpec(
            name, np.dtype(item["dtype"]), tuple(int(size) if size >= 0 else None for size in item["shape_signature"])
        )
        for name, item in inputs.items()
    ]
    outputs = source.options.outputs or ends
    return Runnable(f"TFLite {tf.__version__}", described, outputs, lambda feed: fetch(outputs, feed), trace)


def _real(detail: dict[str, Any], value: Array) -> Array:
    scale, zero = detail["quantization"]
    return (value.astype(np.float32) - zero) * np.float32(scale) if scale else value
