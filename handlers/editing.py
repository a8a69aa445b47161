"""Small questions about tf2onnx's graphs, and edits to them."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import NodeProto, numpy_helper

from tf2onnx_ctpad_handlers import Graph, Node


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """`graph` and every subgraph in it."""
    yield graph
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            yield from graphs_in(body)


def replace_node(ctx: Graph, node: Node, nodes: list[NodeProto]) -> None:
    """Put ONNX `nodes`, which produce the same outputs, in the place of `node`."""
    outputs = {name: (ctx.get_shape(name), ctx.get_dtype(name)) for name in node.output}
    ctx.remove_node(node.name)
    for new in nodes:
        if new.op_type == "Constant":
            ctx.make_const(new.output[0], numpy_helper.to_array(new.attribute[0].t))
            continue
        attributes = {item.name: item for item in new.attribute}
        ctx.make_node(new.op_type, list(new.input), attributes, outputs=list(new.output), name=new.name)
    for name, (shape, dtype) in outputs.items():
        ctx.set_dtype(name, dtype)
        if shape is not None:
            ctx.set_shape(name, shape)
