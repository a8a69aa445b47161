"""Our CPU kernel beside the float32 transposed convolutions of onnxruntime, PyTorch and OpenVINO."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
from onnx import ModelProto

from lab.cases.kernel_calls import DECODER_LAYERS, Problem, decoder_layer
from lab.cases.layer_space import relative_error
from lab.cases.onnx_layers import layer_model
from lab.gpu.gpu_torch import cudnn_call
from lab.tables import print_table
from tf2onnx_ctpad import fix, kernel_library
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.runtime import sessions

Call = Callable[[], Any]
_BURST = 5
_PAUSE = 0.02  # seconds, for the threads of the engine before to stop spinning
_COMPARED = ("PyTorch", "OpenVINO", "ours")


def _on_onnxruntime(model: ModelProto, layer: Problem, threads: int) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = sessions.open_session(OnnxModel(model), sessions.SessionSettings(reproducible=False), options)
    return lambda: session.run(None, {"x": layer.x})[0]


def _on_openvino(model: ModelProto, layer: Problem, threads: int) -> Call:
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings).create_infer_request()
    return lambda: request.infer(layer.x, share_inputs=True, share_outputs=True)[0]


def _engines(layer: Problem, threads: int) -> dict[str, Call]:
    ends = [k - s - b for k, s, b in zip(layer.w.shape[2:], layer.strides, layer.begins, strict=True)]
    model = layer_model(layer.x.shape, layer.w, layer.bias, strides=layer.strides, pads=[*layer.begins, *ends])
    torch.set_num_threads(threads)
    engines = {
        "onnxruntime": _on_onnxruntime(model, layer, threads),
        "PyTorch": cudnn_call(layer, "cpu"),
        "OpenVINO": _on_openvino(model, layer, threads),
        "ours": _on_onnxruntime(fix(model, strategy="kernel"), layer, threads),
    }
    for name in _COMPARED:
        if not relative_error(np.asarray(engines[name]()), engines["onnxruntime"]()) < 1e-5:
            raise CtpadError(f"{name} and onnxruntime disagree")
    return engines


def _in_bursts(engines: dict[str, Call], runs: int) -> dict[str, float]:
    """Each engine's median, in milliseconds. Their threads spin after a call, so they take turns only in bursts."""
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(-(-runs // _BURST)):
        for name, call in engines.items():
            time.sleep(_PAUSE)
            call()
            for _ in range(_BURST):
                start = time.perf_counter()
                call()
                samples[name].append((time.perf_counter() - start) * 1e3)
    return {name: median(values) for name, values in samples.items()}


def run(args: argparse.Namespace) -> None:
    library = kernel_library(cpu_only=True)  # raises, where a session would only warn and time `crop` instead
    peers = f"PyTorch {torch.__version__}, OpenVINO {openvino.__version__.partition('-')[0]}"
    print(f"Single layers, as a ratio to onnxruntime's time. Our kernel takes {facts_of(library).cpu}. {peers}.\n")
    rows = {name: [name] for name in DECODER_LAYERS}
    means = ["geometric mean"]
    columns = ["layer"]
    for threads in (1, 2):
        times = {name: _in_bursts(_engines(decoder_layer(name), threads), args.runs) for name in DECODER_LAYERS}
        for name, item in times.items():
            rows[name] += [
                f"{item['onnxruntime']:.2f} ms",
                *(f"{item[peer] / item['onnxruntime']:.2f}" for peer in _COMPARED),
            ]
        means += [
            "",
            *(
                f"{geometric_mean(item[peer] / item['onnxruntime'] for item in times.values()):.2f}"
                for peer in _COMPARED
            ),
        ]
        columns += [f"onnxruntime, {threads} thread(s)", *_COMPARED]
    print_table(columns, [*rows.values(), means])
