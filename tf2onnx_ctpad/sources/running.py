"""Running TensorFlow graphs and functions on the CPU, through XLA where the plain kernels refuse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, LayerTrace, Runnable, follow
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph
from tf2onnx_ctpad_handlers.patterns.layer_plan import SPATIAL_RANKS

_FOLDABLE = {
    *("BiasAdd", "Add", "AddV2", "Sub", "Mul", "RealDiv", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    *("Identity", "Squeeze", "Transpose", "BatchToSpaceND", "StridedSlice", "Slice"),
}


def cpu_session(graph: Any) -> Any:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    return tf.compat.v1.Session(graph=graph, config=config)


def _plain_or_xla(plain: Callable[[], Any], compiled: Callable[[], Any]) -> list[Array]:
    """The CPU kernels refuse dilation, groups and channels first, each with its own kind of error."""
    with tf.device("/cpu:0"):
        try:
            results = plain()
        except tf.errors.OpError as refusal:
            try:
                results = compiled()
            except (tf.errors.OpError, ValueError):
                raise refusal from None
    return [np.asarray(result) for result in tf.nest.flatten(results) if result is not None]


def graph_runnable(frozen: FrozenGraph, graph_def: Any = None) -> Runnable:
    """Run `graph_def`, which has `frozen`'s tensor names and defaults to `frozen`'s own graph."""
    graph_def = frozen.graph_def if graph_def is None else graph_def
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    session = cpu_session(graph)
    tensors = {frozen.renames.get(name, name): graph.get_tensor_by_name(name) for name in frozen.inputs or ()}

    def fetch(names: list[str], feed: Feed) -> list[Array]:
        values = {tensors[name].name: value for name, value in feed.items()}

        @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
        def compiled(*arguments: Any) -> Any:
            return tf.import_graph_def(graph_def, dict(zip(values, arguments, strict=True)), names, name="")

        return _plain_or_xla(lambda: session.run(names, values), lambda: compiled(*map(tf.constant, values.values())))

    def trace(feed: Feed) -> list[LayerTrace]:
        next_steps = defaultdict(list)
        for op in graph.get_operations():
            for tensor in op.inputs if op.type in _FOLDABLE else ():
                next_steps[tensor.name].append(op.outputs[0].name)
        layers = [op for op in graph.get_operations() if op.type in SPATIAL_RANKS]
        chains = [follow(op.outputs[0].name, next_steps) for op in layers]
        sources = [
            op.inputs[2].op.inputs[0] if op.inputs[2].op.type == "SpaceToBatchND" else op.inputs[2] for op in layers
        ]
        names = [*(tensor.name for tensor in sources), *(name for chain in chains for name in chain)]
        values = dict(zip(names, fetch(names, feed), strict=True)) if names else {}
        return [
            LayerTrace(
                tuple(name.rpartition(":")[0] for name in chain), values[data.name], tuple(values[n] for n in chain)
            )
            for data, chain in zip(sources, chains, strict=True)
        ]

    inputs = [
        InputSpec(
            name, np.dtype(tensor.dtype.as_numpy_dtype), _shape(tensor), tensor.op.type == "PlaceholderWithDefault"
        )
        for name, tensor in tensors.items()
    ]
    outputs = list(frozen.outputs or ())
    public = [frozen.renames.get(name, name) for name in outputs]
    return Runnable(f"TensorFlow {tf.__version__}", inputs, public, lambda feed: fetch(outputs, feed), trace)


def _shape(tensor: Any) -> tuple[int | None, ...] | None:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def function_runnable(frozen: FrozenGraph, call: Callable[..., Any]) -> Runnable:
    """Outputs come from `call`, which takes the inputs in order. Only layer traces come from the frozen graph."""
    runnable = graph_runnable(frozen)
    compiled = tf.function(call, jit_compile=True, autograph=False)

    def run(feed: Feed) -> list[Array]:
        with tf.device("/cpu:0"):
            arguments = [tf.constant(feed[item.name]) for item in runnable.inputs]
        return _plain_or_xla(lambda: call(*arguments), lambda: compiled(*arguments))

    return replace(runnable, run=run)
