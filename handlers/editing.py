"""Small questions about tf2onnx's graphs, and edits to them."""

from __future__ import annotations

from collections.abc import Iterator

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad_handlers import Graph, Node


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """`graph` and every subgraph in it."""
    yield graph
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            yield from graphs_in(body)


def sole_consumer(graph: Graph, node: Node, *op_types: str) -> Node:
    """The only node that reads `node`'s result, as its first input, looking through Identity nodes; or None."""
    consumers = graph.find_output_consumers(node.output[0])
    if len(consumers) != 1 or node.output[0] in graph.outputs or consumers[0].graph is not graph:
        return None
    if consumers[0].type == "Identity":
        return sole_consumer(graph, consumers[0], *op_types)
    return consumers[0] if consumers[0].type in op_types and consumers[0].input[0] == node.output[0] else None


def producer(graph: Graph, tensor: str) -> Node:
    """The node that computes `tensor`, looking through Identity nodes. None if there is none."""
    node = graph.get_node_by_output(tensor)
    while node is not None and node.type in ("Identity", "StopGradient"):
        node = node.inputs[0]
    return node


def constant(graph: Graph, tensor: str) -> Array | None:
    node = producer(graph, tensor)
    return node.get_tensor_value(as_list=False) if node is not None and node.is_const() else None


def become(graph: Graph, node: Node, op_type: str, inputs: list[str], **attributes: object) -> None:
    """Turn `node` into another op with the same result."""
    graph.replace_inputs(node, inputs)
    node.type = op_type
    node.skip_conversion = node.need_skip() and op_type == "Identity"
    node.attr.clear()
    for name, value in attributes.items():
        node.set_attr(name, value)


def bypass(graph: Graph, node: Node, tensor: str) -> None:
    become(graph, node, "Identity", [tensor])


def float_constant(graph: Graph, tensor: str) -> Array | None:
    """Also one that TFLite stores as float16, or that is reshaped to sizes that were proved only late."""
    node = producer(graph, tensor)
    if is_reshaping(node):
        shape = graph.get_shape(tensor)
        flat = float_constant(graph, node.input[0])
        return None if flat is None or shape is None or shape.count(-1) > 1 else flat.reshape(shape)
    value = constant(graph, node.input[0] if node is not None and node.type == "TFL_DEQUANTIZE" else tensor)
    return value if value is not None and value.dtype.kind == "f" else None


def only_reader(graph: Graph, tensor: str) -> Node:
    """The one node that reads `tensor`, at any position; or None."""
    readers = graph.find_output_consumers(tensor)
    return readers[0] if len(readers) == 1 and tensor not in graph.outputs and readers[0].graph is graph else None


def is_reshaping(node: Node) -> bool:
    """Whether it is one of TensorFlow's ops that keep the elements in their order."""
    if node is None or node.type in ("Identity", "StopGradient"):
        return node is not None
    return node.type in ("Reshape", "ExpandDims", "Squeeze") and not node.need_skip()


def before_reshaping(graph: Graph, tensor: str) -> list[str]:
    """`tensor`, and then each earlier one that has the same elements in another shape."""
    chain = [tensor]
    while is_reshaping(node := graph.get_node_by_output(chain[-1])):
        chain.append(node.input[0])
    return chain
