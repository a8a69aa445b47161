"""Counting what the real CUDA provider asks of a GPU in one run, on libraries that compute nothing."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from lab.gpu import pretend
from tf2onnx_ctpad.common.options import FUSED_BIAS, is_on
from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.storage import load
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.bound_model import bind

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Shape")
Job = tuple[Path, Sequence[int]]  # A float32 model with one input, and the shape to run it at.


class Work(NamedTuple):
    launches: int  # A call into cuDNN or cuBLAS is one.
    bytes: int  # The tensors of each node that computes, once each, and twice more for a bias that is not fused.
    transposes: int
    copies: int


def count(jobs: Sequence[Job]) -> list[Work]:
    """Count each model under the options that it records. That takes a process of its own."""
    code = "from lab.gpu import work; work.print_counts(sys.argv[1])"
    with tempfile.TemporaryDirectory() as folder:
        listed = json.dumps([[str(path.absolute()), list(shape)] for path, shape in jobs])
        process, _ = pretend.run(code, Path(folder), listed, counts_launches=True)
    if process.returncode:
        raise CtpadError(f"the CUDA provider's work cannot be counted: {process.stderr.strip().splitlines()[-1]}")
    return [Work(*row) for row in json.loads(process.stdout)]


def print_counts(listed: str) -> None:
    print(json.dumps([_counted(Path(path), shape) for path, shape in json.loads(listed)]))


def _counted(path: Path, shape: Sequence[int]) -> Work:
    loaded, log = load(path), Path(os.environ["PRETEND_CUDNN_LOG"])
    options = require("onnxruntime").SessionOptions()
    options.enable_profiling = True
    options.optimized_model_filepath = "optimised.onnx"
    session = sessions.open_session(loaded, sessions.SessionSettings("cuda", reproducible=False, tf32=True), options)
    feed = {session.get_inputs()[0].name: np.zeros(shape, np.float32)}
    on_device = require("onnxruntime").OrtValue.ortvalue_from_numpy
    launch = bind(session, {name: on_device(value, "cuda") for name, value in feed.items()}, "cuda")
    launch()  # The first run also prepares weights.
    log.write_text("")
    launch()
    launches = len(log.read_text().split())

    graph = onnx.load("optimised.onnx").graph
    events = json.loads(Path(session.end_profiling()).read_text())
    results = {event["name"].removesuffix("_kernel_time"): event["args"] for event in events}
    sizes = {tensor.name: external.byte_count(tensor) for tensor in graph.initializer}
    sizes |= {name: value.nbytes for name, value in feed.items()}
    for node in graph.node:
        sizes.update(zip(node.output, map(_bytes_of, results[node.name]["output_type_shape"]), strict=False))
    fuses = is_on(sessions.served_options(loaded, {}), FUSED_BIAS)
    moved = sum(_moved(node, sizes, fuses) for node in graph.node if node.op_type not in _VIEWS)
    ops = [node.op_type for node in graph.node]
    return Work(launches, moved, ops.count("Transpose"), sum(op.startswith("Memcpy") for op in ops))


def _bytes_of(tensor: dict[str, Any]) -> int:
    ((dtype, shape),) = tensor.items()
    return int(math.prod(shape)) * np.dtype("float32" if dtype == "float" else dtype).itemsize


def _moved(node: onnx.NodeProto, sizes: dict[str, int], fuses_bias: bool) -> int:
    read, written = (sum(sizes.get(name, 0) for name in names) for names in (node.input, node.output))
    if node.op_type == "Slice":
        read = written
    if node.op_type == "InstanceNormalization":  # It reads once for the statistics, and once to apply them.
        read *= 2
    adds_bias = node.op_type in ("Conv", "ConvTranspose") and len(node.input) > 2 and not fuses_bias
    return read + written * (3 if adds_bias else 1)
