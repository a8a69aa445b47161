"""Our CPU kernel beside onnxruntime's own ConvTranspose, which takes asymmetric pads on the CPU."""

from __future__ import annotations

import argparse
from statistics import geometric_mean

from lab.cases.kernel_calls import DECODER_LAYERS, decoder_layer
from lab.cases.layer_space import relative_error
from lab.cases.onnx_layers import layer_model
from lab.tables import print_table
from tf2onnx_ctpad import fix, kernel_library
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.timing import bound_run, interleaved


def run(args: argparse.Namespace) -> None:
    kernel_library(cpu_only=True)  # raises, where a session would only warn and time `crop` instead
    rows, ratios = [], []
    for name in DECODER_LAYERS:
        layer = decoder_layer(name)
        ends = [k - s - b for k, s, b in zip(layer.w.shape[2:], layer.strides, layer.begins, strict=True)]
        model = layer_model(layer.x.shape, layer.w, layer.bias, strides=layer.strides, pads=[*layer.begins, *ends])
        sessions = [
            sessions.open_session(OnnxFile(item), sessions.SessionSettings())
            for item in (model, fix(model, strategy="kernel"))
        ]
        if not relative_error(*(session.run(None, {"x": layer.x})[0] for session in sessions)) < 1e-5:
            raise CtpadError(f"the kernel is wrong on {name}")
        calls = {str(index): bound_run(session, {"x": layer.x}, "cpu") for index, session in enumerate(sessions)}
        theirs, ours = (timing.median for timing in interleaved(calls, args.runs).values())
        ratios.append(ours / theirs)
        rows.append([name, f"{theirs:.2f} ms", f"{ratios[-1]:.2f}"])
    print_table(
        ["layer", "onnxruntime's ConvTranspose", "our CPU kernel, ratio"],
        [*rows, ["geometric mean", "", f"{geometric_mean(ratios):.2f}"]],
    )
