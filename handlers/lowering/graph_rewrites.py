"""Rewriting a frozen graph with TensorFlow's own ops, before tf2onnx reads it."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad_handlers.freezing import graph_defs, grappler, weight_placeholders
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights
from tf2onnx_ctpad_handlers.lowering import complex_numbers, decompositions, frames_as_layers, idle_dropout


def lowered(
    graph_def: GraphDef,
    weights: Weights,
    io_tensors: list[str],
    ops_of_the_user: Collection[str],
    is_stream: bool = False,
) -> GraphDef:
    """Return the graph without complex numbers, and without the ops that we decompose. `weights` is updated."""
    for lowering in (idle_dropout, complex_numbers, decompositions, *[frames_as_layers] * is_stream):
        if not lowering.has_work(graph_def, ops_of_the_user):
            continue
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
            replaced, obstacles = lowering.lower(graph, graph_def, weights, io_tensors)
        if not replaced and not obstacles:
            continue
        graph_def = graph.as_graph_def()
        nodes = graph_defs.by_name(graph_def)
        for name, tensor in replaced.items():
            node = nodes[graph_defs.node_of(name)]
            graph_defs.become(node, "Identity", [tensor.name], T=tensor.dtype.as_datatype_enum)
        graph_def = graph_defs.pruned(graph_def, io_tensors)
        for node in graph_def.node:
            if node.name in obstacles:
                raise LayerError(node.name, f"this {node.op} {obstacles[node.name]}")
        weight_placeholders.take_back(graph_def, weight_placeholders.set_constants_aside(graph_def), weights)
        graph_def = grappler.simplified(graph_def, weights, io_tensors)
    return graph_def
