"""Which nodes depend on the values of which tensors. Reading only a tensor's shape does not count."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import is_kind, reads
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.shapes.traits import SHAPE_OPS


def upstream(scope: Scope, name: str) -> list[NodeProto]:
    found: dict[int, NodeProto] = {}
    pending = [name]
    while pending:
        node = scope.producer(pending.pop())
        if node is not None and id(node) not in found:
            found[id(node)] = node
            pending += () if is_kind(node, *SHAPE_OPS) else reads(node)
    return list(found.values())


def depends_on(scope: Scope, names: Iterable[str], source: NodeProto) -> bool:
    """Return whether `source` must run before any of `names` is known, even if only for a shape."""
    later = set(source.output)
    for node in scope.nodes:
        if not later.isdisjoint(reads(node)):
            later.update(node.output)
    return not later.isdisjoint(filter(None, names))


def computed_from(scope: Scope, inputs: Iterable[str]) -> Iterator[NodeProto]:
    varying = set(inputs)
    for node in scope.nodes:
        if not is_kind(node, *SHAPE_OPS) and not varying.isdisjoint(reads(node)):
            varying.update(node.output)
            yield node
