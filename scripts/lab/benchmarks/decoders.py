"""Everyday decoders beside the same networks written directly in ONNX."""

from __future__ import annotations

import argparse
from statistics import geometric_mean, median

import onnxslim
import tensorflow as tf
import tf2onnx.convert
from onnx import ModelProto

from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.layer_space import relative_error
from lab.cases.onnx_layers import random_array
from lab.cases.yardsticks import OPSET, yardstick
from lab.tables import print_table
from tf2onnx_ctpad import convert
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import copied
from tf2onnx_ctpad.runtime import serving, sessions
from tf2onnx_ctpad.runtime.bound_model import bind
from tf2onnx_ctpad.runtime.timing import interleaved

_PASSES = 5
_COMPARED = ("stock", "onnxslim", "ours")


def _models(name: str, version: int) -> dict[str, ModelProto]:
    source = keras_decoder(name, version)
    function = tf.function(lambda x: source(x, training=False), autograph=False)
    signature = [tf.TensorSpec(source.input_shape, name="x")]
    stock = tf2onnx.convert.from_function(function, signature, opset=OPSET)[0]
    ours = convert.from_function(function, signature, opset=OPSET, verify=False)[0]
    x = random_array(DECODERS[name][1])
    if not relative_error(serving.session(ours, "cpu").run(None, {"x": x})[0], function(x).numpy()) < 1e-4:
        raise CtpadError(f"{name} differs from TensorFlow, so its time would mean nothing")
    return {"stock": stock, "onnxslim": onnxslim.slim(copied(stock)), "ours": ours, "yardstick": yardstick(name)}


def _ratios(name: str, models: dict[str, ModelProto], provider: str, runs: int) -> dict[str, float]:
    feed = {"x": random_array(DECODERS[name][1])}
    settings = sessions.SessionSettings(provider, reproducible=False)
    passes = []
    for _ in range(_PASSES):  # where a session's buffers happen to lie moves its time
        opened = {label: sessions.open_session(OnnxModel(model), settings) for label, model in models.items()}
        calls = {label: bind(session, feed, provider) for label, session in opened.items()}
        passes.append(interleaved(calls, -(-runs // _PASSES), warm_up=2))
    return {label: median(item[label].median / item["yardstick"].median for item in passes) for label in _COMPARED}


def run(args: argparse.Namespace) -> None:
    tf.config.set_visible_devices([], "GPU")
    rows = []
    results = []
    for name in DECODERS:
        for version in (3, 2):
            models = _models(name, version)
            results.append(_ratios(name, models, args.provider, args.runs))
            nodes = " / ".join(str(len(model.graph.node)) for model in models.values())
            rows.append([f"{name}, Keras {version}", *(f"{ratio:.2f}" for ratio in results[-1].values()), nodes])
    rows.append(
        ["geometric mean", *(f"{geometric_mean(item[label] for item in results):.2f}" for label in _COMPARED), ""]
    )
    print("Latency, as a ratio to the yardstick's.\n")
    print_table(["network", *_COMPARED, "nodes: stock / onnxslim / ours / yardstick"], rows)
