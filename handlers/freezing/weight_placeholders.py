"""Keeping large weights out of the graph, which TensorFlow and tf2onnx copy many times over.

Each becomes a Placeholder, whose value is kept in a dictionary under the node's name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.weights import LARGE
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, data_inputs, node_of

Weights = dict[str, Array]
_FLOATS = (tf.float16, tf.float32, tf.float64)
_SET_ASIDE = "_ctpad_set_aside"
# As in stock tf2onnx, this quantizer must reach the ONNX model, and control flow has rewriters of its own.
_NEVER_FOLDED = ("Placeholder", "QuantizeAndDequantize", "Switch", "Merge", "Enter", "Exit", "NextIter")


def hold(node: NodeDef, value: Array, weights: Weights) -> None:
    """Make `node` produce `value`: as a placeholder if it is a large float array, and otherwise as a constant."""
    dtype = tf.as_dtype(value.dtype)
    if value.size > LARGE and dtype in _FLOATS:
        graph_defs.become_placeholder(node, dtype.as_datatype_enum, value.shape)
        weights[node.name] = value
    else:
        graph_defs.become_constant(node, value)


def set_constants_aside(graph_def: GraphDef) -> list[Array]:
    """Empty the large constants, in functions too. Until `take_back`, nothing may be computed from the graph."""
    values: list[Array] = []
    for node in graph_defs.all_nodes(graph_def):
        tensor = node.attr["value"].tensor if node.op == "Const" else None
        if tensor and tensor.dtype in _FLOATS and math.prod(dim.size for dim in tensor.tensor_shape.dim) > LARGE:
            node.attr[_SET_ASIDE].i = len(values)
            values.append(tf.make_ndarray(tensor))
            tensor.CopyFrom(type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape))
    return values


def is_set_aside(node: NodeDef) -> bool:
    return _SET_ASIDE in node.attr


def take_back(graph_def: GraphDef, values: list[Array], weights: Weights) -> None:
    """Turn the emptied constants of the main graph into placeholders, and give all others their values back."""
    for node in graph_def.node:
        if _SET_ASIDE in node.attr and len(node.input) == 0:
            hold(node, values[node.attr[_SET_ASIDE].i], weights)
    for node in graph_defs.all_nodes(graph_def):
        if _SET_ASIDE in node.attr:
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values[node.attr[_SET_ASIDE].i]))
            del node.attr[_SET_ASIDE]


def fold_constants(graph_def: GraphDef, weights: Weights, io_nodes: Collection[str]) -> None:
    """Fold, in one run, what depends only on constants and weight placeholders. The `io_nodes` are never folded."""
    nodes = graph_defs.by_name(graph_def)
    fixed = set()
    for node in graph_defs.in_topological_order(graph_def):
        is_computable = _is_foldable(node) and all(node_of(name) in fixed for name in node.input)
        if node.name not in io_nodes and (node.name in weights or is_computable):
            fixed.add(node.name)

    def origin(name: str) -> str:
        while nodes[name].op == "Identity":
            name = node_of(nodes[name].input[0])
        return name

    read = [name for node in graph_def.node if node.name not in fixed for name in data_inputs(node)]
    wanted = sorted(
        {name for name in read if node_of(name) in fixed and _is_worth_folding(name, nodes, weights, origin)}
    )
    if wanted:
        for name, value in zip(wanted, compute(graph_def, weights, wanted), strict=True):
            holder = graph_def.node.add(name=f"{name.replace(':', '_')}/folded")
            hold(holder, np.asarray(value), weights)
    replaced = {name: f"{name.replace(':', '_')}/folded" for name in wanted}
    for name in read:
        if node_of(name) in fixed and origin(node_of(name)) in weights:
            replaced[name] = origin(node_of(name))
    for node in graph_def.node:
        if node.name not in fixed and not replaced.keys().isdisjoint(node.input):
            node.input[:] = [replaced.get(name, name) for name in node.input]


def _is_foldable(node: NodeDef) -> bool:
    definition = op_def_registry.get(node.op)
    if definition is None or definition.is_stateful or graph_defs.called_functions(node):
        return False
    gives_handle = node.op.startswith("TensorList") or node.op == "EmptyTensorList"
    return not gives_handle and not node.op.startswith(_NEVER_FOLDED)


def _is_worth_folding(tensor: str, nodes: dict[str, NodeDef], weights: Weights, origin: Callable[[str], str]) -> bool:
    """Fold only results of large weights. Grappler has folded small constants, and the rest would enlarge the model."""
    return origin(node_of(tensor)) not in weights and not graph_defs.upstream(nodes, [tensor]).isdisjoint(weights)


def compute(graph_def: GraphDef, weights: Weights, tensors: list[str]) -> list[Array]:
    part = graph_defs.pruned(graph_def, tensors)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(part, name="")
    feed = {f"{node.name}:0": weights[node.name] for node in part.node if node.name in weights}
    with tf.compat.v1.Session(graph=graph, config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})) as session:
        return list(session.run([name if ":" in name else f"{name}:0" for name in tensors], feed))


def with_weights(graph_def: GraphDef, weights: Weights) -> GraphDef:
    result = tf.compat.v1.GraphDef()
    result.CopyFrom(graph_def)
    for node in result.node:
        if node.name in weights:
            graph_defs.become_constant(node, weights[node.name])
    return result
