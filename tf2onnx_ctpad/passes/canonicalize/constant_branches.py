"""Inlining an If whose condition is constant.

If(true, then_branch, else_branch)  ->  the nodes of then_branch
"""

from __future__ import annotations

from onnx import GraphProto, NodeProto, helper

from tf2onnx_ctpad.ir.nodes import attribute, is_op, label, renamed
from tf2onnx_ctpad.ir.scope import Scope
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
    defined = [*(item.name for item in branch.initializer), *(name for inner in branch.node for name in inner.output)]
    names = {name: scope.names.fresh(name) for name in defined if name}
    graph = attribute(renamed(helper.make_node("If", [], [], branch=branch), names), "branch")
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
