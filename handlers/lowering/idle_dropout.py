"""Dropout that keeps everything, as TF1's does at `keep_prob=1`, becomes its input. It would stay a random op."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights
from tf2onnx_ctpad_handlers.lowering.pairs import Tensor
from tf2onnx_ctpad_handlers.lowering.tensor_sizes import TensorSizes


def has_work(graph_def: GraphDef, ops_of_the_user: Collection[str]) -> bool:
    return any(node.op == "RandomUniform" for node in graph_def.node)


def _lowest(tensor: Tensor) -> float | None:
    """For a uniform random number plus a constant, which lies from that constant to just below 1 more, return it."""
    op = tensor.op
    if op.type in ("Identity", "Snapshot"):
        return _lowest(op.inputs[0])
    for number, other in (op.inputs, op.inputs[::-1]) if op.type in ("Add", "AddV2", "Mul") else ():
        value = tf.get_static_value(number) if number.shape.rank == 0 else None
        if value is not None and (op.type != "Mul" or value == 1) and (low := _lowest(other)) is not None:
            return low + (0 if op.type == "Mul" else float(value))
    return 0 if op.type == "RandomUniform" else None


def _is_all_ones(mask: Tensor) -> bool:
    op = mask.op
    if op.type in ("Cast", "Identity"):
        return _is_all_ones(op.inputs[0])
    if op.type == "GreaterEqual" and op.inputs[1].shape.rank == 0:
        return _lowest(op.inputs[0]) == 0 and np.array_equal(tf.get_static_value(op.inputs[1]), 0)
    return bool(op.type == "Floor" and _lowest(op.inputs[0]) == 1)


def lower(
    graph: Any, graph_def: GraphDef, weights: Weights, io_tensors: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    sizes, replaced = TensorSizes(graph), {}
    for op in graph.get_operations():
        for mask, x in {"Mul": ((0, 1), (1, 0)), "SelectV2": ((0, 1),)}.get(op.type, ()):
            if not _is_all_ones(op.inputs[mask]):
                continue
            shape, result = sizes.shape(op.inputs[x].name), op.outputs[0]
            if shape is not None and shape == sizes.shape(result.name):
                replaced[result.name] = op.inputs[x]
    return replaced, {}
