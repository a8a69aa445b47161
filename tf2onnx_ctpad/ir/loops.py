"""Reading a Loop's operands by their meaning, and writing a changed copy of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from onnx import GraphProto, NodeProto, ValueInfoProto

from tf2onnx_ctpad.ir.nodes import edited, is_op, keep_only, optional_input, reads
from tf2onnx_ctpad.ir.scope import Scope


@dataclass(frozen=True)
class Variable:
    """A value that one iteration hands to the next."""

    first: str  # This is its value before the loop.
    current: ValueInfoProto  # This is the body's input, and `following` is its output.
    following: ValueInfoProto
    last: str  # This is its value after the loop.


@dataclass(frozen=True)
class ScanOutput:
    """A value of each iteration, and the tensor in which the loop stacks those."""

    step: ValueInfoProto
    stacked: str


@dataclass(frozen=True)
class Loop:
    outer: Scope
    node: NodeProto
    body: Scope
    trip_count: str  # This and the first condition are empty if they are omitted.
    first_condition: str
    next_condition: ValueInfoProto
    variables: Sequence[Variable]
    scan_outputs: Sequence[ScanOutput]
    nodes: Sequence[NodeProto]

    @property
    def graph(self) -> GraphProto:
        return cast(GraphProto, self.body.body)

    @property
    def iteration(self) -> str:
        return self.graph.input[0].name

    def is_invariant(self, name: str) -> bool:
        """Return whether the body takes `name` from outside, or stores it."""
        return not self.body.defines(name) or self.body.is_stored(name)

    def as_node(self) -> NodeProto:
        """Return a Loop with these fields, without the nodes that its body no longer needs."""
        outputs = [self.next_condition, *(item.following for item in self.variables)]
        outputs += [item.step for item in self.scan_outputs]
        needed = {value.name for value in outputs}
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(reads(node))
                kept.append(node)
        inputs = [*self.graph.input[:2], *(item.current for item in self.variables)]
        graph = GraphProto(name=self.graph.name, node=kept[::-1], input=inputs, output=outputs)
        graph.initializer.extend(self.graph.initializer)
        keep_only(graph.initializer, lambda tensor: tensor.name in needed)
        graph.value_info.extend(value for value in self.graph.value_info if value.name in needed)
        results = [*(item.last for item in self.variables), *(item.stacked for item in self.scan_outputs)]
        operands = [self.trip_count, self.first_condition, *(item.first for item in self.variables)]
        return edited(self.node, operands, results, body=graph)


def loops_in(root: Scope) -> Iterator[Loop]:
    """Yield the well-formed loops, but none inside one that has been edited, since that edit has copied its body."""
    for node in root.nodes:
        for body in root.inner_scopes(node):
            if is_op(node, "Loop") and (loop := _read(root, node, body)):
                yield loop
            if not root.is_replaced(node):
                yield from loops_in(body)


def _read(outer: Scope, node: NodeProto, body: Scope) -> Loop | None:
    graph = cast(GraphProto, body.body)
    count = len(graph.input) - 2
    if len(node.input[2:]) != count or len(node.output) != len(graph.output) - 1 or graph.sparse_initializer:
        return None
    if outer.index.model.proto.ir_version < 4:  # There a graph lists its initializers among its inputs.
        return None
    variables = list(map(Variable, node.input[2:], graph.input[2:], graph.output[1:], node.output))
    scans = list(map(ScanOutput, graph.output[1 + count :], node.output[count:]))
    trips, condition = optional_input(node, 0), optional_input(node, 1)
    return Loop(outer, node, body, trips, condition, graph.output[0], variables, scans, body.nodes)
