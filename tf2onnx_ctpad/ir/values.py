"""Values and nodes that know their place in the graph. They describe it as it was when its scope was opened."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto

from tf2onnx_ctpad.ir import nodes, operands
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.traits import Kind


class Value(str):
    """A tensor. It is its own name, so it can be any node's input. An omitted input is the empty name."""

    scope: Scope

    def __new__(cls, scope: Scope, name: str) -> Value:
        value = super().__new__(cls, name)
        value.scope = scope
        return value

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A copy, as for a report, is only the name."""
        return str, (str(self),)

    @property
    def producer(self) -> Node | None:
        proto = self.scope.producer(self)
        return None if proto is None else Node(self.scope, proto)

    @property
    def users(self) -> list[Node]:
        return [Node(self.scope, proto) for proto in self.scope.consumers(self)]

    @property
    def sole_user(self) -> Node | None:
        """The one node that reads it, if nothing else can see it."""
        proto = self.scope.sole_consumer(self)
        return None if proto is None else Node(self.scope, proto)

    @property
    def dtype(self) -> int:
        return self.scope.dtype(self)

    @property
    def shape(self) -> list[Size] | None:
        """Its symbolic shape. Two sizes are equal only if that is proved for every input."""
        return self.scope.sizes.shape(self)

    @property
    def rank(self) -> int:
        """Its number of axes, or 0 if that is unknown."""
        return len(self.scope.shape(self) or self.shape or ())

    def size(self, axis: int) -> int | None:
        """Return the size of one axis of `shape`, if it is a number."""
        if not -self.rank <= axis < self.rank:
            return None
        inferred = self.scope.shape(self)  # Where this has the answer, it spares the symbolic work.
        return (inferred and inferred[axis]) or self.scope.sizes.dimension(self, axis).value

    @property
    def is_constant(self) -> bool:
        """Whether it is stored in the model, and no caller can feed another value."""
        return self.scope.is_stored(self) and not self.scope.is_overridable(self)

    @property
    def constant(self) -> Array | None:
        return self.scope.constant(self)

    @property
    def scalar(self) -> float | None:
        """Its number, if it is a constant with no axes."""
        return operands.filling(self.scope, self) if self.is_constant and self.scope.shape(self) == () else None


@dataclass(frozen=True, eq=False)
class Node:
    scope: Scope
    proto: NodeProto

    @property
    def name(self) -> str:
        return self.scope.name_of(self.proto)

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def kind(self) -> Kind:
        return nodes.traits_of(self.proto).kind

    def is_op(self, *op_types: str) -> bool:
        return nodes.is_op(self.proto, *op_types)

    def is_kind(self, *kinds: Kind) -> bool:
        return nodes.is_kind(self.proto, *kinds)

    @property
    def is_replaced(self) -> bool:
        return self.scope.is_replaced(self.proto)

    @property
    def inputs(self) -> list[Value]:
        return [Value(self.scope, name) for name in self.proto.input]

    def input(self, index: int) -> Value:
        return Value(self.scope, nodes.optional_input(self.proto, index))

    @property
    def outputs(self) -> list[Value]:
        return [Value(self.scope, name) for name in self.proto.output]

    @property
    def output(self) -> Value:
        return Value(self.scope, next(iter(self.proto.output), ""))

    def attribute(self, name: str, default: Any = None) -> Any:
        return nodes.attribute(self.proto, name, default)

    def integers(self, name: str, index: int) -> list[int] | None:
        """Return the attribute `name` or the constant input `index`: empty if omitted, and None if it is computed."""
        return operands.integers(self.scope, self.proto, name, index)

    def sliced_axes(self) -> dict[int, operands.SliceBounds | None] | None:
        """Return the axes that this changes, if it is a Slice."""
        rank = self.is_op("Slice") and self.input(0).rank
        return operands.sliced_axes(self.scope, self.proto, rank) if rank else None


def nodes_of(root: Scope) -> Iterator[Node]:
    """Yield every node in running order, through subgraphs and function calls."""
    return (Node(scope, proto) for scope, proto in root.walk())
