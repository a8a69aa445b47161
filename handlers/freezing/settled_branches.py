"""Branches on a variable that only the other branch assigns, as in weight normalisation.

    If(initialised, do nothing, { initialise the weights; initialised = True })  ->  do nothing

The condition has its present value in the first call. If the model then no longer assigns what the condition reads,
it has that value in every later call too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad_handlers.freezing import graph_defs, grappler, variables, weight_placeholders
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, data_inputs, node_of

IN_CONDITIONS = {
    *("Const", "ReadVariableOp", "Identity", "Squeeze", "Cast", "LogicalNot", "LogicalAnd", "LogicalOr", "All", "Any"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
}


def take_settled_branches(graph_def: GraphDef, by_handle: dict[str, Any], kept: Sequence[str]) -> GraphDef:
    """Return the graph with each such If replaced by its branch. `by_handle` has the variable of each handle's node."""
    nodes = graph_defs.by_name(graph_def)
    reads: dict[str, set[str]] = {}
    for node in graph_def.node:
        if node.op in ("If", "StatelessIf"):
            sources = graph_defs.upstream(nodes, node.input[:1])
            handles = sources & by_handle.keys()
            if handles and all(_is_plain(nodes[name]) for name in sources - handles):
                reads[node.name] = handles
    while reads:
        candidate = _with_branches_taken(graph_def, list(reads), by_handle)
        written = variables.written(candidate, set().union(*reads.values()))
        if not written:  # A branch may hold further ones.
            return take_settled_branches(grappler.inlined(candidate, kept), by_handle, kept)
        reads = {name: handles for name, handles in reads.items() if not handles & written}
    return graph_def


def _is_plain(node: NodeDef) -> bool:
    return node.op in IN_CONDITIONS and not weight_placeholders.is_set_aside(node)


def _with_branches_taken(graph_def: GraphDef, names: list[str], by_handle: dict[str, Any]) -> GraphDef:
    result = tf.compat.v1.GraphDef()
    result.CopyFrom(graph_def)
    nodes = graph_defs.by_name(result)
    for name, condition in zip(names, _conditions(graph_def, names, by_handle), strict=True):
        _become_call(nodes[name], "then_branch" if condition.all() else "else_branch")
    return result


def _conditions(graph_def: GraphDef, names: list[str], by_handle: dict[str, Any]) -> list[Any]:
    nodes = graph_defs.by_name(graph_def)
    tensors = [nodes[name].input[0] for name in names]
    part = tf.compat.v1.GraphDef(versions=graph_def.versions)
    part.node.extend(nodes[name] for name in sorted(graph_defs.upstream(nodes, tensors)))
    for node in part.node:
        node.input[:] = data_inputs(node)
        if node.op == "ReadVariableOp":
            (handle,) = graph_defs.upstream(nodes, node.input) & by_handle.keys()
            graph_defs.become_constant(node, np.asarray(by_handle[handle].numpy()))
    return list(map(np.asarray, weight_placeholders.compute(part, {}, tensors)))


def _become_call(node: NodeDef, branch: str) -> None:
    attributes = {"f": node.attr[branch], "Tin": node.attr["Tin"], "Tout": node.attr["Tout"]}
    inputs = [*node.input[1:], f"^{node_of(node.input[0])}"]
    node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="StatefulPartitionedCall", input=inputs, attr=attributes))
