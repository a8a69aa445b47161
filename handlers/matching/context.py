"""What an idiom is, and the context in which it is matched.

An idiom is a group of TensorFlow ops that we can write more cheaply as a whole. Its pattern asks the context about the
graph and queues edits on it. Those are applied only after every node has been tried, since the proof of one match may
lead through another.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tf2onnx_ctpad.errors import printable
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.operation import Operation, Sizes, Unproved
from tf2onnx_ctpad.shapes.traits import ONNX_OPS, RESHAPING, TENSORFLOW_OPS, UNKNOWN_OP, Kind
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.sizes import GraphSizes

if TYPE_CHECKING:
    from tf2onnx_ctpad_handlers.ops.op import Op
    from tf2onnx_ctpad_handlers.state import Conversion

OP_PREFIX = "Ctpad"


class NearMiss(Exception):
    """The ops look like the idiom, but it is not proved. The message completes the sentence "It is left, since"."""


@dataclass(frozen=True)
class Idiom:
    """An idiom that calls `Context.replace` has an emitter and a size rule. Both get what the pattern has found."""

    name: str
    starts_at: Sequence[str] | None  # The pattern is tried on each node of these types, or on all.
    pattern: Callable[[Context, Node], None]
    emit: Callable[[Op, Any], None] | None = None
    size_rule: Callable[[Operation, Any], Sizes] = lambda op, found: op.shape()

    @property
    def op_type(self) -> str:
        """The type of the node that stands for a match until it is emitted."""
        return OP_PREFIX + self.name.title().replace(" ", "")


@dataclass(frozen=True)
class Match:
    idiom: Idiom
    found: Any

    def shape(self, op: Operation) -> Sizes:
        return self.idiom.size_rule(op, self.found)


def log_near_miss(idiom: str, node: str, reason: object) -> None:
    message = f"{node!r} is not converted as {idiom}, since {reason}."
    logging.getLogger("tf2onnx.ctpad").info("%s", printable(message))


class Context:
    """One graph as a pattern sees it. An op that the user's own handler converts is hidden, so no idiom takes it in."""

    def __init__(self, graph: Graph, conversion: Conversion) -> None:
        self.graph = graph
        self.conversion = conversion
        self.sizes = GraphSizes(graph, conversion.matches)
        self._edits: list[Callable[[], None]] = []
        self._replacements: dict[str, tuple[Sequence[str], Any]] = {}
        self._hidden: Node = None

    def match(self, idiom: Idiom) -> bool:
        """Try the idiom on every node, apply its edits, and return whether there were any."""
        for node in list(self.graph.get_nodes()):
            if (idiom.starts_at is None or node.type in idiom.starts_at) and self._visible(node) is not None:
                self._try(idiom, node)
        if not self._edits and not self._replacements:
            return False
        for edit in self._edits:
            edit()
        for tensor, (inputs, found) in self._replacements.items():
            node = self.graph.get_node_by_output(tensor)
            graphs.become(node, idiom.op_type, inputs)
            self.conversion.matches[node] = Match(idiom, found)
        self._edits, self._replacements = [], {}
        self.sizes = GraphSizes(self.graph, self.conversion.matches)
        return True

    def _try(self, idiom: Idiom, node: Node) -> None:
        self._hidden = None
        queued = len(self._edits), len(self._replacements)
        reason = None
        try:
            idiom.pattern(self, node)
        except NearMiss as miss:
            reason = str(miss)
        except Unproved:
            pass
        if self._hidden is not None and queued == (len(self._edits), len(self._replacements)):
            reason = f"a handler of your own converts the {self._hidden.type} {self._hidden.name!r}"
        if reason:
            log_near_miss(idiom.name, node.name, reason)

    def _visible(self, node: Node) -> Node:
        """Return `node`, or None if it is the user's, is in another graph, or has only ONNX's meaning."""
        if node is None or node.graph is not self.graph:
            return None
        if node.type in self.conversion.ops_of_the_user:
            self._hidden = node
            return None
        kinds = {table.get(node.type, UNKNOWN_OP).kind for table in (ONNX_OPS, TENSORFLOW_OPS)}
        return node if not node.need_skip() or kinds in ({Kind.ELEMENTWISE}, {Kind.TRANSPOSE}) else None

    # Questions about the graph. Those that return a node give None where there is none that fits.

    def shape(self, tensor: str) -> list[Size]:
        """Return the tensor's sizes. If its rank is unknown, this ends the match."""
        shape = self.sizes.shape(tensor)
        if shape is None:
            raise Unproved
        return shape

    def node(self, tensor: str) -> Node:
        """Return the node that computes `tensor`."""
        return self._visible(self.graph.get_node_by_output(tensor))

    def origin(self, tensor: str) -> str:
        """Return `tensor` as it is before any Identity nodes."""
        while (node := self.node(tensor)) is not None and node.type in graphs.IDENTITIES:
            tensor = node.input[0]
        return tensor

    def producer(self, tensor: str, *op_types: str) -> Node:
        """Return the node that computes `tensor` before any Identity nodes, if it is one of any `op_types` given."""
        node = self.node(self.origin(tensor))
        return node if node is not None and (not op_types or node.type in op_types) else None

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in map(self._visible, self.graph.find_output_consumers(tensor)) if node is not None]

    def only_reader(self, tensor: str) -> Node:
        """Return the one node that reads `tensor`, if nothing else can see that tensor."""
        readers = self.graph.find_output_consumers(tensor)
        return self._visible(readers[0]) if len(readers) == 1 and tensor not in self.graph.outputs else None

    def follower(self, node: Node, *op_types: str) -> Node:
        """Return the only reader of `node`'s result behind any Identity nodes, if that is its first input."""
        reader = self.only_reader(node.output[0])
        if reader is not None and reader.type == "Identity":
            return self.follower(reader, *op_types)
        return reader if reader is not None and reader.type in op_types and reader.input[0] == node.output[0] else None

    def before_reshaping(self, tensor: str) -> list[str]:
        """Return `tensor`, and then each earlier tensor that has the same elements in another shape."""
        chain = [tensor]
        while is_reshaping(node := self.node(chain[-1])):
            chain.append(node.input[0])
        return chain

    def constant(self, tensor: str) -> Array | None:
        return graphs.constant(self.graph, tensor)

    def float_constant(self, tensor: str) -> Array | None:
        """Return a float constant, also if TFLite stores it as float16 or if it is reshaped to proved sizes."""
        node = self.producer(tensor)
        if is_reshaping(node):
            shape = self.graph.get_shape(tensor)
            flat = self.float_constant(node.input[0])
            return None if flat is None or shape is None or shape.count(-1) > 1 else flat.reshape(shape)
        value = self.constant(node.input[0] if node is not None and node.type == "TFL_DEQUANTIZE" else tensor)
        return value if value is not None and value.dtype.kind == "f" else None

    def found_for(self, tensor: str) -> Any:
        """Return what this idiom has already found for the node that computes `tensor`, or None."""
        return self._replacements.get(tensor, ((), None))[1]

    # Edits, which are queued.

    def replace(self, node: Node, inputs: Sequence[str], found: Any = None) -> None:
        """Have the idiom's emitter compute `node`'s result from `inputs`."""
        self._replacements[node.output[0]] = inputs, found

    def become(self, node: Node, op_type: str, inputs: Sequence[str], **attributes: object) -> None:
        """Turn `node` into another TensorFlow op that has the same result."""
        if op_type in self.conversion.ops_of_the_user:
            raise NearMiss(f"a handler of your own converts {op_type}")
        self.edit(functools.partial(graphs.become, node, op_type, inputs, **attributes))

    def edit(self, edit: Callable[[], None]) -> None:
        self._edits.append(edit)


def is_reshaping(node: Node) -> bool:
    """Return whether the node keeps its input's elements in their order."""
    if node is None:
        return False
    return node.type in graphs.IDENTITIES or TENSORFLOW_OPS.get(node.type, UNKNOWN_OP).kind in RESHAPING
