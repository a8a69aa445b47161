"""Published architectures through stock tf2onnx and through us: whether each is right, how lean, and how soon."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto

from lab.cases.architectures import ARCHITECTURES, Architecture
from lab.cases.layer_space import Array, relative_error
from lab.cases.onnx_layers import random_array
from lab.tables import print_table
from tf2onnx_ctpad import audit, convert
from tf2onnx_ctpad.ir.nodes import all_nodes, is_kind, is_op
from tf2onnx_ctpad.shapes.traits import SHAPE_OPS, Kind

_PACKAGES = Path(__file__).parents[3] / "build" / "architectures"
_COUNTS = ("nodes", "size nodes", "copies")
_LIMIT = 1e-3


def size_nodes(model: ModelProto) -> int:
    """Count the nodes that only compute sizes: a Shape, and what is computed from such nodes and constants alone."""
    nodes = list(all_nodes(model))
    data = {value.name for value in model.graph.input} | {name for node in nodes for name in node.output}
    data -= {node.output[0] for node in nodes if is_op(node, "Constant")}
    sizes: set[str] = set()
    count = 0
    for node in nodes:
        operands = data.intersection(node.input)
        makes_data = is_kind(node, Kind.FILL, Kind.EXPAND, Kind.RANGE, Kind.RESHAPE, Kind.TILE, Kind.OTHER)
        if is_kind(node, *SHAPE_OPS) or (operands and operands <= sizes and not makes_data):
            sizes.update(node.output)
            count += 1
    return count


def _figures(make: Callable[[], ModelProto], examples: list[tuple[Array, Array]]) -> dict[str, Any]:
    try:
        started = time.perf_counter()
        model = make()
        seconds = time.perf_counter() - started
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        results = [(session.run(None, {"x": x})[0], y) for x, y in examples]
    except Exception:
        return {"result": "fails"}
    is_right = all(actual.shape == y.shape and relative_error(actual, y) < _LIMIT for actual, y in results)
    placement = audit(model, placement=True).placement
    counts = (
        sum(not is_op(node, "Constant") for node in all_nodes(model)),
        size_nodes(model),
        placement and placement.copies,
    )
    return {"result": "right" if is_right else "wrong", "seconds": seconds, **dict(zip(_COUNTS, counts, strict=True))}


def seeded_source(architecture: Architecture) -> Any:
    from tf2onnx_ctpad.cli.demo_networks import seeded

    source = architecture.build(architecture.shape)
    tables = [(weight, weight.numpy()) for weight in source.non_trainable_weights if "moving" not in weight.name]
    seeded(source)
    for weight, value in tables:  # These are masks and indices, which must stay as they are.
        weight.assign(value)
    return source


def environment_for(keras: int) -> dict[str, str]:
    path = os.pathsep.join([str(_PACKAGES), os.environ.get("PYTHONPATH", "")])
    return os.environ | {"PYTHONPATH": path, "TF_USE_LEGACY_KERAS": str(int(keras == 2))}


def _measure(name: str) -> None:
    """Print the figures of stock's model and of ours. Each architecture has a process of its own, for its Keras."""
    import tensorflow as tf
    import tf2onnx

    architecture = ARCHITECTURES[name]
    source = seeded_source(architecture)
    signature = [tf.TensorSpec([None, *architecture.shape], name="x")]
    inputs = [random_array([batch, *(size or 32 * (batch + 1) for size in architecture.shape)]) for batch in (1, 2)]
    examples = [(x, np.asarray(source(x, training=False))) for x in inputs]

    def function() -> Any:
        return tf.function(lambda x: source(x, training=False))

    for converter in (tf2onnx.convert, convert):  # The first call of each also imports much.
        converter.from_function(tf.function(tf.tanh), signature)
    stock = _figures(lambda: tf2onnx.convert.from_function(function(), signature)[0], examples)
    print(json.dumps([stock, _figures(lambda: convert.from_function(function(), signature)[0], examples)]))


def _row(name: str, stock: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    pairs = [f"{stock.get(key, '-')} / {ours.get(key, '-')}" for key in ("result", *_COUNTS)]
    is_timed = "seconds" in stock and "seconds" in ours
    return [name, *pairs, f"{ours['seconds'] / stock['seconds']:.2f} of {stock['seconds']:.1f} s" if is_timed else ""]


def run(args: argparse.Namespace) -> None:
    figures = {}
    for name, architecture in ARCHITECTURES.items():
        output = subprocess.check_output(
            [sys.executable, "-m", __name__, name], env=environment_for(architecture.keras), stderr=subprocess.DEVNULL
        )
        figures[name] = json.loads(output.splitlines()[-1])
    both = [pair for pair in figures.values() if all("seconds" in side for side in pair)]
    totals = [
        {"result": sum(pair[side]["result"] == "right" for pair in figures.values())}
        | {key: sum(pair[side][key] for pair in both) for key in (*_COUNTS, "seconds")}
        for side in (0, 1)
    ]
    rows = [_row(name, *pair) for name, pair in {**figures, "all that both convert": totals}.items()]
    print_table(["architecture", "result", *_COUNTS, "conversion time, ratio to stock"], rows)


if __name__ == "__main__":
    _measure(sys.argv[1])
