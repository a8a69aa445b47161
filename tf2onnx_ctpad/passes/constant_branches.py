"""Inlining an If whose condition is constant.

If(true, then_branch, else_branch)  ->  the nodes of then_branch
"""

from __future__ import annotations

from typing import cast

from onnx import GraphProto, NodeProto, helper

from tf2onnx_ctpad.graph.nodes import attribute, bodies, is_op, label
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.passes.job import Job


def inline_constant_branches(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        node_names = {node.name for node in scope.nodes}
        for node in scope.nodes:
            condition = scope.constant(node.input[0]) if is_op(node, "If") else None
            if condition is None or condition.size != 1:
                continue
            branch = attribute(node, "then_branch" if condition.item() else "else_branch")
            if not branch.sparse_initializer:
                scope.replace(node, _inlined(scope, node, branch, node_names))


def _inlined(scope: Scope, node: NodeProto, branch: GraphProto, node_names: set[str]) -> list[NodeProto]:
    """Return the branch's nodes, ending in the If's outputs. Another subgraph may use the same names inside."""
    graph = GraphProto()
    graph.CopyFrom(branch)
    defined = [*(item.name for item in graph.initializer), *(name for inner in graph.node for name in inner.output)]
    _rename_values(graph, {name: scope.names.fresh(name) for name in defined if name})
    for inner in graph.node:
        if inner.name and inner.name in node_names:
            inner.name = scope.names.fresh(inner.name)
        node_names.add(inner.name)
    build = scope.builder(label(node))
    build.nodes += [helper.make_node("Constant", [], [item.name], value=item) for item in graph.initializer]
    build.nodes += graph.node
    for result, output in zip(graph.output, node.output, strict=True):
        if output:
            build.op("Identity", result.name)
            build.finish(output)
    return build.nodes


def _rename_values(root: GraphProto, names: dict[str, str]) -> None:
    for graph in cast(list[GraphProto], list(bodies(root))):
        for values in (graph.input, graph.output, graph.value_info, graph.initializer):
            for value in values:
                value.name = names.get(value.name, value.name)
        for node in graph.node:
            for field in (node.input, node.output):
                field[:] = [names.get(name, name) for name in field]
