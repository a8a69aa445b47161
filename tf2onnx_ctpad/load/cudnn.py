"""Recurrent layers without cuDNN, whose op has no kernel for the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.cudnn import GATES, OPS


@contextmanager
def without_cudnn(model: Any) -> Iterator[None]:
    """Make a Keras 3 model compute as it does on a machine with no GPU. With a mask, cuDNN gives other values."""
    settings = [(vars(layer), layer.use_cudnn) for layer in model._flatten_layers() if "use_cudnn" in vars(layer)]
    for fields, _ in settings:
        fields["use_cudnn"] = False
    try:
        yield
    finally:
        for fields, value in settings:
            fields["use_cudnn"] = value


def uses_cudnn(graph_def: Any) -> bool:
    return any(node.op in OPS for node in graph_def.node)


def written_out(graph_def: Any) -> Any:
    """Return the graph with each of cuDNN's ops replaced by a loop over the equations that NVIDIA documents."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        results = {op.name: _as_loop(op) for op in graph.get_operations() if op.type in OPS}
    result = graph.as_graph_def()
    for node in result.node:
        if node.name in results:
            graph_defs.become(node, "IdentityN", [tensor.name for tensor in results[node.name]])
            node.attr["T"].list.type.extend(tensor.dtype.as_datatype_enum for tensor in results[node.name])
    return result


def _as_loop(op: Any) -> list[Any]:
    """Return the sequence and the last states of a single layer in one direction."""
    mode = op.get_attr("rnn_mode").decode()
    perm = [1, 0, 2] if op.type == "CudnnRNNV3" and not op.get_attr("time_major") else [0, 1, 2]
    x = tf.transpose(op.inputs[0], perm)
    first = [tf.transpose(state, perm)[0] for state in op.inputs[1 : 3 if mode == "lstm" else 2]]
    width, units = x.shape[-1], first[0].shape[-1]
    count = GATES[mode] * units
    kernel, recurrent_kernel, bias, recurrent_bias = tf.split(
        op.inputs[3], [count * width, count * units, count, count]
    )
    is_inside = tf.range(tf.shape(x)[0])[:, None, None] < (
        op.inputs[4][:, None] if len(op.inputs) > 4 else tf.shape(x)[0]
    )

    def step(states: list[Any], given: tuple[Any, Any]) -> list[Any]:
        fed = tf.matmul(given[0], tf.reshape(kernel, [count, width]), transpose_b=True) + bias
        kept = tf.matmul(states[0], tf.reshape(recurrent_kernel, [count, units]), transpose_b=True) + recurrent_bias
        if mode == "lstm":
            enter, forget, candidate, show = tf.split(fed + kept, 4, 1)
            cell = tf.sigmoid(forget) * states[1] + tf.sigmoid(enter) * tf.tanh(candidate)
            following = [tf.sigmoid(show) * tf.tanh(cell), cell]
        else:
            reset, update = tf.split(tf.sigmoid((fed + kept)[:, : 2 * units]), 2, 1)
            candidate = tf.tanh(fed[:, 2 * units :] + reset * kept[:, 2 * units :])
            following = [(1 - update) * candidate + update * states[0]]
        return [
            tf.ensure_shape(tf.where(given[1], new, old), old.shape) for new, old in zip(following, states, strict=True)
        ]

    steps = tf.scan(step, (x, is_inside), first)
    results = [tf.where(is_inside, steps[0], tf.zeros((), x.dtype)), steps[0][-1:], steps[-1][-1:]]
    return [tf.transpose(result, perm) for result in results]
