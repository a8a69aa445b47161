"""Patterns of nodes, and the one matcher.

    P.Add(P.MatMul("x", P.constant("w")).named("dense"), P.scalar("c"))

A string matches any value and names it. If it occurs twice, both must be the same value. Inputs that a pattern does
not list are free, and those of a commutative op match in either order. An op stands for its first result, and a
Split for any of its parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.shapes.traits import Kind

_COMMUTATIVE = ("Add", "Mul", "Min", "Max", "And", "Or", "Equal")


@dataclass(frozen=True)
class Stored:
    """An initializer or a Constant."""

    name: str
    is_scalar: bool = False


@dataclass(frozen=True)
class Op:
    types: tuple[str | Kind, ...]
    inputs: tuple[Pattern, ...] = ()
    name: str = ""
    is_optional: bool = False

    def __call__(self, *inputs: Pattern) -> Op:
        return replace(self, inputs=inputs)

    def named(self, name: str) -> Op:
        """Give the rule this node."""
        return replace(self, name=name)

    def optional(self) -> Op:
        """Match its first input too, as if the node were not there. Its name then stands for None."""
        return replace(self, is_optional=True)

    def takes(self, node: Node) -> bool:
        return any(node.is_op(item) if isinstance(item, str) else node.is_kind(item) for item in self.types)


Pattern = Op | Stored | str


class _Patterns:
    """`P.Relu` is one op, and `P["Add", "Sub"]` or `P[Kind.ELEMENTWISE]` is any of several."""

    def __getattr__(self, op_type: str) -> Op:
        return Op((op_type,))

    def __getitem__(self, types: str | Kind | tuple[str | Kind, ...]) -> Op:
        return Op(types if isinstance(types, tuple) else (types,))

    constant: Callable[[str], Stored] = Stored

    @staticmethod
    def scalar(name: str) -> Stored:
        return Stored(name, is_scalar=True)


P = _Patterns()


@dataclass(frozen=True)
class Match:
    names: dict[str, Any] = field(default_factory=dict)  # Each is a Value, a Node or None.
    inner: tuple[Node, ...] = ()  # The matched nodes, but for the last.
    constants: tuple[Value, ...] = ()

    def naming(self, name: str, item: Value | Node | None) -> Match:
        return replace(self, names={**self.names, name: item}) if name else self


def matches(pattern: Op, node: Node, found: Match = Match()) -> Iterator[Match]:
    """Yield each way in which the graph that ends in `node` has the pattern's structure."""
    inputs = node.inputs if pattern.takes(node) else None
    if inputs is None or len(inputs) < len(pattern.inputs):
        return
    orders = [inputs]
    if pattern.inputs and node.is_op(*_COMMUTATIVE):
        orders = [inputs, inputs[::-1]] if len(inputs) == 2 else []
    for order in orders:
        yield from _all_match(pattern.inputs, order, found.naming(pattern.name, node))


def match(pattern: Op, value: Value) -> dict[str, Any] | None:
    """Return what the pattern names, if `value` is computed so."""
    return next((found.names for found in _value_matches(pattern, value, Match())), None)


def _all_match(patterns: Sequence[Pattern], values: Sequence[Value], found: Match) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for first in _value_matches(patterns[0], values[0], found):
        yield from _all_match(patterns[1:], values[1:], first)


def _value_matches(pattern: Pattern, value: Value, found: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if found.names.get(pattern, value) == value:
            yield found.naming(pattern, value)
    elif isinstance(pattern, Stored):
        if value.scope.is_stored(value) and not (pattern.is_scalar and value.scope.shape(value) != ()):
            yield from _value_matches(pattern.name, value, replace(found, constants=(*found.constants, value)))
    else:
        if (node := value.producer) and (node.output == value or node.is_op("Split")):
            yield from matches(pattern, node, replace(found, inner=(*found.inner, node)))
        if pattern.is_optional:
            yield from _value_matches(pattern.inputs[0], value, found.naming(pattern.name, None))
