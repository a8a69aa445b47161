"""Small questions about nodes, and walks over everything that a model nests."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy.typing as npt
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import MAX_NESTING
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.shapes.traits import ONNX_OPS, UNKNOWN_OP, Kind, Traits

Array = npt.NDArray[Any]
Body = GraphProto | FunctionProto
Shape = tuple[int | None, ...]

STANDARD_DOMAINS = ("", "ai.onnx")


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    if node is None or node.op_type not in op_types:
        return False
    # onnxruntime's quantizer writes these two in its own domain for 4 and 16 bits.
    is_twin = node.domain == "com.microsoft" and node.op_type in ("QuantizeLinear", "DequantizeLinear")
    return node.domain in STANDARD_DOMAINS or is_twin


def traits_of(node: NodeProto) -> Traits:
    name = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return ONNX_OPS.get(name, UNKNOWN_OP)


def is_kind(node: NodeProto | None, *kinds: Kind) -> bool:
    return node is not None and traits_of(node).kind in kinds


def is_transposed_convolution(node: NodeProto) -> bool:
    """Return whether the node is ONNX's op for that, or our own."""
    return is_kind(node, Kind.TRANSPOSED_CONVOLUTION)


def channels_first(rank: int) -> list[int]:
    """Return the permutation from TensorFlow's usual layout to ONNX's."""
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def label(node: NodeProto) -> str:
    """Return a name for the node in a message, since many producers leave nodes unnamed."""
    return node.name or next(iter(node.output), node.op_type)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def optional_input(node: NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def edited(
    node: NodeProto, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None, **attributes: Any
) -> NodeProto:
    """Return a copy of `node` with the given parts replaced. An attribute given as None is removed."""
    result = NodeProto()
    result.CopyFrom(node)
    if inputs is not None:
        result.input[:] = inputs
    if outputs is not None:
        result.output[:] = outputs
    del result.attribute[:]
    result.attribute.extend(item for item in node.attribute if item.name not in attributes)
    result.attribute.extend(
        onnx.helper.make_attribute(name, value) for name, value in attributes.items() if value is not None
    )
    return result


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    for item in node.attribute:
        if item.type == AttributeProto.GRAPH and not item.ref_attr_name:
            yield item.name, item.g
        for graph in item.graphs:
            yield item.name, graph


def reads(node: NodeProto) -> Iterator[str]:
    """Yield the names that `node` reads, including those that its subgraphs read."""
    yield from filter(None, node.input)
    for _, graph in subgraphs(node):
        yield from output_names(graph)
        for inner in graph.node:
            yield from reads(inner)


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """Return a copy of `node` in which values have new names, in its subgraphs too."""
    result = edited(node)
    inner = [cast(GraphProto, body) for _, graph in subgraphs(result) for body in bodies(graph)]
    for graph in inner:
        for values in (graph.input, graph.output, graph.value_info, graph.initializer):
            for value in values:
                value.name = names.get(value.name, value.name)
    for item in (result, *(item for graph in inner for item in graph.node)):
        for field in (item.input, item.output):
            field[:] = [names.get(name, name) for name in field]
    return result


def in_running_order(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """Return the nodes in their order, but with each one put off until what it reads has been computed."""
    nodes = list(nodes)
    missing = {name for node in nodes for name in node.output}
    waiting: dict[str, list[NodeProto]] = defaultdict(list)
    pending, ordered = nodes[::-1], []
    while pending:
        node = pending.pop()
        own = {name for _, graph in subgraphs(node) for name in names_defined_in(graph)}
        if (name := next((name for name in reads(node) if name in missing and name not in own), None)) is not None:
            waiting[name].append(node)
            continue
        ordered.append(node)
        missing.difference_update(node.output)
        pending += reversed([reader for name in node.output for reader in waiting.pop(name, ())])
    return ordered + [node for readers in waiting.values() for node in readers]  # Those are in a cycle.


def names_defined_in(root: GraphProto) -> Iterator[str]:
    for graph in cast(Iterator[GraphProto], bodies(root)):
        yield from (value.name for field in (graph.input, graph.initializer) for value in field)
        yield from (name for node in graph.node for name in node.output)


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise CtpadError(f"the model nests subgraphs or functions deeper than the limit of {MAX_NESTING} levels")


def bodies(body: Body, depth: int = 0) -> Iterator[Body]:
    """Yield `body` and every subgraph in it, outermost first."""
    check_depth(depth)
    yield body
    for node in body.node:
        for _, graph in subgraphs(node):
            yield from bodies(graph, depth + 1)


def nodes_in(root: Body) -> Iterator[NodeProto]:
    return (node for body in bodies(root) for node in body.node)


def all_bodies(model: ModelProto) -> Iterator[Body]:
    yield from bodies(model.graph)
    for function in model.functions:
        yield from bodies(function)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for body in all_bodies(model) for node in body.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for body in all_bodies(model):
        if isinstance(body, GraphProto):
            yield from body.initializer
            yield from (part for sparse in body.sparse_initializer for part in (sparse.values, sparse.indices))
        for item in (item for node in body.node for item in node.attribute):
            yield from [item.t] if item.HasField("t") else item.tensors


def output_names(body: Body) -> list[str]:
    return [value.name for value in body.output] if isinstance(body, GraphProto) else list(body.output)


def names_in(root: Body) -> set[str]:
    """Return every value name and node name in `root` and its subgraphs."""
    names: set[str] = set()
    for body in bodies(root):
        if isinstance(body, GraphProto):
            names.update(value.name for field in (body.input, body.initializer, body.value_info) for value in field)
        else:
            names.update(body.input)
        for node in body.node:
            names.update(node.input, node.output, [node.name])
    return names


def standard_opset(owner: ModelProto | FunctionProto) -> int:
    return next((item.version for item in owner.opset_import if item.domain in STANDARD_DOMAINS), 0)


def keep_only(field: Any, keep: Any) -> None:
    """Filter a repeated field in place. Rebuilding it instead would copy every weight that stays."""
    for index in reversed(range(len(field))):
        if not keep(field[index]):
            del field[index]


def copied(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    return result
