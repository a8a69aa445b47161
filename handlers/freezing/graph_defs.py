"""Traversals of a GraphDef, and small edits to its nodes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.ir.nodes import Array

GraphDef = Any
NodeDef = Any


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def with_port(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def data_inputs(node: NodeDef) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def by_name(graph_def: GraphDef) -> dict[str, NodeDef]:
    return {node.name: node for node in graph_def.node}


def all_nodes(graph_def: GraphDef) -> Iterator[NodeDef]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def in_topological_order(graph_def: GraphDef) -> list[NodeDef]:
    """Sort the nodes topologically, following control edges but not the back edges of TensorFlow 1's loops."""
    nodes = by_name(graph_def)
    waiting = {}
    readers = defaultdict(list)
    for node in graph_def.node:
        sources = {name for name in map(node_of, node.input) if nodes[name].op != "NextIteration"}
        waiting[node.name] = len(sources)
        for name in sources:
            readers[name].append(node)
    ready = deque(node for node in graph_def.node if not waiting[node.name])
    ordered = []
    while ready:
        ordered.append(ready.popleft())
        for reader in readers[ordered[-1].name]:
            waiting[reader.name] -= 1
            if not waiting[reader.name]:
                ready.append(reader)
    return ordered


def upstream(
    nodes: dict[str, NodeDef], tensors: Iterable[str], inputs_of: Callable[[NodeDef], Iterable[str]] = data_inputs
) -> set[str]:
    """Return the names of the nodes that produce `tensors`, and of all their ancestors."""
    found: set[str] = set()
    pending = [name for name in map(node_of, tensors) if name in nodes]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += map(node_of, inputs_of(nodes[name]))
    return found


def called_functions(node: NodeDef) -> list[str]:
    values = node.attr.values()
    return [function.name for value in values for function in (value.func, *value.list.func) if function.name]


def ops_within(graph_def: GraphDef, nodes: Iterable[NodeDef]) -> Iterator[NodeDef]:
    library = {function.signature.name: function for function in graph_def.library.function}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        for name in called_functions(node):
            if name in library:
                pending += library.pop(name).node_def


def pruned(graph_def: GraphDef, tensors: Iterable[str]) -> GraphDef:
    """Return a copy with only what `tensors` need. Copying also frees the memory of earlier edits."""
    needed = upstream(by_name(graph_def), tensors, lambda node: node.input)
    result = tf.compat.v1.GraphDef(versions=graph_def.versions)
    result.node.extend(node for node in graph_def.node if node.name in needed)
    for node in result.node:
        node.attr.pop("_class", None)  # It may name a node that was pruned.
    called = {name for node in ops_within(graph_def, result.node) for name in called_functions(node)}
    result.library.function.extend(item for item in graph_def.library.function if item.signature.name in called)
    return result


def become(node: NodeDef, op: str, inputs: Iterable[str] = (), **types: int) -> None:
    """Turn `node` into another op. `types` are its attributes that name a dtype."""
    inputs = list(inputs)
    name = node.name
    node.Clear()
    node.name, node.op = name, op
    node.input.extend(inputs)
    for key, dtype in types.items():
        node.attr[key].type = dtype


def become_constant(node: NodeDef, value: Array) -> None:
    become(node, "Const", dtype=tf.as_dtype(value.dtype).as_datatype_enum)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))


def become_placeholder(node: NodeDef, dtype: int, shape: Iterable[int | None]) -> None:
    become(node, "Placeholder", dtype=dtype)
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
