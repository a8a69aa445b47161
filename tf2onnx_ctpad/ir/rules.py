"""Local rewrite rules, and the driver that applies them.

A rule is a function under `@rule(pattern)`. Its parameters are filled by name: `op` builds nodes, `node` is the last of
the matched ones, and the others come from the pattern or the caller. It returns what takes the place of that node's
results, or None if this was no match after all. `require` gives the reason for a near miss.

The driver holds the guards that every rule needs, and dead code elimination drops the nodes that are no longer read.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import VERBOSE
from tf2onnx_ctpad.errors import printable
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, edited, label
from tf2onnx_ctpad.ir.patterns import Match, Op, matches
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, nodes_of

_logger = logging.getLogger("tf2onnx_ctpad.rules")
Replacement = str | Sequence[str] | None
_T = TypeVar("_T")


class NearMiss(Exception):
    """A pattern has matched, and the rewrite does not apply. The message says why."""


def require(condition: _T | None, why_not: str) -> _T:
    if not condition:
        raise NearMiss(why_not)
    return condition


def known(item: _T | None, what: str) -> _T:
    if item is None:
        raise NearMiss(f"{what} is not known")
    return item


class Ops(Builder):
    """`op.Relu(x)` adds a Relu. Nothing reaches the graph until the rule has returned."""

    def __init__(self, node: Node) -> None:
        scope = node.scope
        super().__init__(scope.opset, scope.names.fresh, label(node.proto), scope.index.model.weights)
        self.new_constants: list[tuple[Node, Mapping[int, Array]]] = []

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        return functools.partial(self.op, op_type)

    def rewired(self, node: Node, inputs: Sequence[str], **attributes: Any) -> list[str]:
        """Add a copy of a node with several results, which keep their names."""
        self.nodes.append(edited(node.proto, inputs, **attributes))
        return []

    def set_constants(self, node: Node, values: Mapping[int, Array]) -> None:
        """Give an earlier node other values for these of its inputs."""
        require(not node.is_replaced, f"{node.name!r} is being rewritten already")
        self.new_constants.append((node, values))


@dataclass(frozen=True)
class Rule:
    rewrite: Callable[..., Replacement]
    patterns: Sequence[Op]
    parameters: Sequence[str]
    dtypes: Sequence[int]
    opset: int
    shared: bool


def rule(
    *patterns: Op, dtypes: Sequence[int] = (), opset: int = 0, shared: bool = False
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule for results of `dtypes`, from `opset` on. If `shared`, its inner nodes may have other readers."""
    return lambda rewrite: Rule(rewrite, patterns, list(inspect.signature(rewrite).parameters), dtypes, opset, shared)


def apply_rules(root: Scope, rules: Sequence[Rule], **context: Any) -> None:
    """Sweep once over the graph, and queue at each node the first rewrite that applies."""
    pairs = [(item, pattern) for item in rules for pattern in item.patterns]
    by_op: dict[tuple[str, str], list[tuple[Rule, Op]]] = {}
    for node in nodes_of(root):
        if (key := (node.proto.domain, node.op_type)) not in by_op:
            by_op[key] = [(item, pattern) for item, pattern in pairs if pattern.takes(node)]
        attempts = ((item, found) for item, pattern in by_op[key] for found in matches(pattern, node))
        any(_attempt(item, node, found, context) for item, found in attempts)


def _attempt(item: Rule, node: Node, found: Match, context: Mapping[str, Any]) -> bool:
    if any(matched.is_replaced for matched in (node, *found.inner)):  # The next sweep will see what became of it.
        return False
    op = Ops(node)
    given = {**context, **found.names, "op": op, "node": node}
    try:
        _guard(item, node, found)
        replacement = item.rewrite(**{name: given.get(name) for name in item.parameters})
    except NearMiss as reason:
        log(node.scope, f"{item.rewrite.__name__} leaves {node.name!r}: {reason}")
        return False
    if replacement is None:
        return False
    for earlier, values in op.new_constants:
        replace_constants(earlier, values)
    node.scope.replace(node.proto, _ending_in(op, replacement, node))
    log(node.scope, f"{item.rewrite.__name__} rewrites {node.name!r}")
    return True


def _guard(item: Rule, node: Node, found: Match) -> None:
    require(node.scope.opset >= item.opset, f"it needs opset {item.opset}")
    if item.dtypes and node.output.dtype not in item.dtypes:
        raise NearMiss(f"its type is {TensorProto.DataType.Name(node.output.dtype).lower()}")
    for value in found.constants:
        require(value.is_constant, f"a caller can override {value!r}")
    for inner in () if item.shared else found.inner:
        require(node.scope.outputs.isdisjoint(inner.outputs), f"{inner.name!r} gives an output of the graph")
        readers = [user for value in inner.outputs for user in value.users]
        require(len(readers) == 1 and node.scope.defines(inner.output), f"{inner.name!r} has other readers")


def replace_constants(node: Node, values: Mapping[int, Array]) -> None:
    """Queue the edit that gives a node other values for these of its inputs."""
    build = node.scope.builder(label(node.proto))
    inputs = [
        node.scope.store(build, name, values[index]) if index in values else name
        for index, name in enumerate(node.inputs)
    ]
    node.scope.replace(node.proto, [*build.nodes, edited(node.proto, inputs)])


def _ending_in(op: Ops, replacement: str | Sequence[str], node: Node) -> list[NodeProto]:
    """Return the new nodes, whose results have the names of those that they replace."""
    results = [replacement] if isinstance(replacement, str) else replacement
    unread = {new.output[0]: new for new in op.nodes}
    for name in (name for new in op.nodes for name in new.input):
        unread.pop(name, None)
    for result, output in zip(results, node.outputs, strict=False):
        if result in unread:
            unread.pop(result).output[0] = output
        else:
            op.Identity(result)  # Constant folding drops it.
            op.finish(output)
    return op.nodes


def log(scope: Scope, message: str) -> None:
    if _logger.isEnabledFor(VERBOSE) and message not in scope.index.logged:
        scope.index.logged.add(message)
        _logger.log(VERBOSE, "%s", printable(message))
