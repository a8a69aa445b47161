"""Dense and tensordot on an image or a sequence, which TensorFlow flattens to a matrix and back.

Reshape(MatMul(Reshape(x, [-1, c]), w), [n, h, w, units])  ->  MatMul(x, w)
"""

from __future__ import annotations

from collections.abc import Iterator

from tf2onnx_ctpad.shapes.traits import TENSORFLOW_OPS, UNKNOWN_OP, Kind
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss, is_reshaping


def _pattern(context: Context, product: Node) -> None:
    weights = context.shape(product.input[1])
    if len(weights) != 2 or product.get_attr_value("transpose_a", 0) or context.graph.get_rank(product.input[0]) != 2:
        return
    rows, columns = reversed(weights) if product.get_attr_value("transpose_b", 0) else weights
    chain = [product]  # TFLite puts the bias and the activation before the second Reshape.
    while (reader := context.only_reader(chain[-1].output[0])) is not None and _works_on_columns(reader, chain[-1]):
        chain.append(reader)
    result = context.shape(reader.output[0]) if is_reshaping(reader) else []
    if len(result) < 3 or result[-1] != columns:
        return
    wanted = [*result[:-1], rows]
    source = next((name for name in _other_shapes(context, product) if context.sizes.shape(name) == wanted), None)
    if source is None:
        raise NearMiss("its input is not proved to have had the leading sizes that its result is given")

    def skip_flattening() -> None:
        context.graph.replace_input(product, product.input[0], source, 0)
        for node in chain:
            context.graph.set_shape(node.output[0], graphs.as_declared(result))
        graphs.become(reader, "Identity", reader.input[:1])

    context.edit(skip_flattening)


def _works_on_columns(node: Node, before: Node) -> bool:
    if node.input[0] != before.output[0]:
        return False
    if node.type in ("Add", "AddV2", "BiasAdd"):
        return node.graph.get_rank(node.input[1]) in (0, 1) and node.get_attr_value("data_format", b"NHWC") == b"NHWC"
    return len(node.input) == 1 and TENSORFLOW_OPS.get(node.type, UNKNOWN_OP).kind is Kind.ELEMENTWISE


def _other_shapes(context: Context, product: Node) -> Iterator[str]:
    """Yield the tensors that have the elements of the product's input. TFLite skips a Reshape before another one."""
    chain = context.before_reshaping(product.input[0])
    yield from chain
    for sibling in context.readers(chain[-1]):
        if sibling.type == "Reshape" and product not in context.graph.extract_sub_graph_nodes(sibling.output):
            yield sibling.output[0]


IDIOM = Idiom("a MatMul without flattening", ("MatMul",), _pattern)
