"""Dense and tensordot on an image or a sequence, which TensorFlow flattens to a matrix and back."""

from __future__ import annotations

from collections.abc import Iterator

from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import before_reshaping, bypass, is_reshaping, only_reader
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

_ACTIVATIONS = ("Identity", "Relu", "Relu6", "Tanh")  # TFLite puts these and the bias before the second Reshape


def drop_flattening(graph: Graph, conversion: Conversion) -> bool:
    if {"MatMul", "Reshape"} & conversion.ops_of_the_user:
        return False
    sizes = SymbolicSizes(graph)
    products = [node for node in graph.get_nodes() if node.type == "MatMul" and not node.need_skip()]
    found = list(filter(None, (_unflattened(graph, node, sizes) for node in products)))
    for source, chain, reshape in found:
        graph.replace_input(chain[0], chain[0].input[0], source, 0)
        for node in chain:
            graph.set_shape(
                node.output[0],
                [-1 if size.value is None else size.value for size in sizes.shape(reshape.output[0]) or ()],
            )
        bypass(graph, reshape, reshape.input[0])
    return bool(found)


def _unflattened(graph: Graph, product: Node, sizes: SymbolicSizes) -> tuple[str, list[Node], Node] | None:
    """The input before it was flattened, the nodes that work on the matrix, and the Reshape that ends them."""
    weights = sizes.shape(product.input[1]) or []
    if len(weights) != 2 or product.get_attr_value("transpose_a", 0) or graph.get_rank(product.input[0]) != 2:
        return None
    rows, columns = reversed(weights) if product.get_attr_value("transpose_b", 0) else weights
    chain = [product]
    while (reader := only_reader(graph, chain[-1].output[0])) is not None and _works_on_columns(
        graph, reader, chain[-1]
    ):
        chain.append(reader)
    result = sizes.shape(reader.output[0]) if is_reshaping(reader) else None
    if not result or len(result) < 3 or result[-1] != columns:
        return None
    wanted = [*result[:-1], rows]
    source = next((name for name in _forms(graph, product) if sizes.shape(name) == wanted), None)
    return (source, chain, reader) if source else None


def _works_on_columns(graph: Graph, node: Node, before: Node) -> bool:
    if node.input[0] != before.output[0]:
        return False
    is_bias = node.type in ("Add", "AddV2", "BiasAdd") and graph.get_rank(node.input[1]) in (0, 1)
    return node.type in _ACTIVATIONS or (is_bias and node.get_attr_value("data_format", b"NHWC") == b"NHWC")


def _forms(graph: Graph, product: Node) -> Iterator[str]:
    """Tensors that have the elements of the product's input. TFLite skips a Reshape that another one follows."""
    chain = before_reshaping(graph, product.input[0])
    yield from chain
    for sibling in graph.find_output_consumers(chain[-1]):
        is_reshape = sibling.type == "Reshape" and sibling.graph is graph and not sibling.need_skip()
        if is_reshape and product not in graph.extract_sub_graph_nodes(sibling.output):
            yield sibling.output[0]
