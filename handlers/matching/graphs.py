"""Reading and editing tf2onnx's graphs, without regard to idioms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tf2onnx import utils

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad_handlers import Graph, Node

IDENTITIES = ("Identity", "StopGradient")


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """Yield `graph` and every subgraph in it."""
    yield graph
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            yield from graphs_in(body)


def constant(graph: Graph, tensor: str) -> Array | None:
    """Return the tensor's value if it is a constant, looking through Identity nodes."""
    node = graph.get_node_by_output(tensor)
    while node is not None and node.type in IDENTITIES:
        node = node.inputs[0]
    return node.get_tensor_value(as_list=False) if node is not None and node.is_const() else None


def add_constant(node: Node, value: Array) -> str:
    """Add a constant that is named after `node`, and return its tensor."""
    return str(node.graph.make_const(utils.make_name(node.name), value).output[0])


def become(node: Node, op_type: str, inputs: Sequence[str], **attributes: object) -> None:
    """Turn `node` into another op that has the same result."""
    node.graph.replace_inputs(node, list(inputs))
    node.type = op_type
    node.skip_conversion = node.need_skip() and op_type == "Identity"
    node.attr.clear()
    for name, value in attributes.items():
        node.set_attr(name, value)


def as_declared(shape: Sequence[Size]) -> list[int]:
    """Return a shape as tf2onnx records it, with -1 for a dynamic size."""
    return [-1 if size.value is None else size.value for size in shape]
