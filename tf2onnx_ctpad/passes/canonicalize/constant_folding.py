"""Constant folding. The same sweep drops the nodes that change nothing, and does common subexpression elimination.

Transpose(weights)  ->  a constant
Pad(x, zeros)       ->  x
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.nodes import (
    STANDARD_DOMAINS,
    Array,
    attribute,
    bodies,
    edited,
    is_kind,
    is_op,
    label,
    names_defined_in,
    output_names,
    reads,
    renamed,
    subgraphs,
    traits_of,
)
from tf2onnx_ctpad.ir.operands import flipped_axes, integers, sliced_axes
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, known, require, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.ir.weights import LARGE
from tf2onnx_ctpad.passes.canonicalize.evaluation import can_evaluate, evaluate
from tf2onnx_ctpad.passes.job import Goal, Job
from tf2onnx_ctpad.shapes.traits import Kind

_LOSSLESS = {(TensorProto.INT32, TensorProto.INT64), (TensorProto.FLOAT16, TensorProto.FLOAT)}


def fold_constants(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        _Sweep(scope, may_grow=job.goal is Goal.CONVERT).run()


@rule(P.Split(P.constant("weights")))
def split_constant(op: Ops, node: Node, weights: Value, job: Job) -> list[str]:
    """Fold a Split of a constant. The sweep below takes only nodes with one result."""
    axis = node.attribute("axis", 0)
    sizes = [require(part.size(axis), "a part is empty, or its size is not known") for part in node.outputs]
    require(job.goal is Goal.CONVERT or weights.sole_user, "the file would grow")
    require(node.scope.outputs.isdisjoint(node.outputs), "a part is an output of the graph")
    parts = np.split(known(weights.constant, "its input"), np.cumsum(sizes)[:-1], axis)
    return [op.constant(part, "weights") for part in parts]


class _Sweep:
    def __init__(self, scope: Scope, may_grow: bool) -> None:
        """Unless the file `may_grow`, weights that are shared or stored in a narrow type stay as they are."""
        self._scope = scope
        self._may_grow = may_grow
        self._aliases: dict[str, str] = {}
        self._computed: dict[str, Array] = {}
        self._seen: dict[Hashable, NodeProto] = {}
        self._producers: dict[str, NodeProto] = {}
        # A node must still produce these names: a subgraph cannot give another graph's value, or tell two of one name.
        inner = [graph for node in scope.nodes for _, graph in subgraphs(node)]
        self._fixed_names = scope.outputs | {name for graph in inner for name in names_defined_in(graph)}
        self._fixed_names |= {name for graph in inner for body in bodies(graph) for name in output_names(body)}

    def run(self) -> None:
        results = [(node, self._visit(node)) for node in self._scope.nodes]
        renames = self._drop_final_identities(results)
        for original, node in results:
            if node is not None and not renames.keys().isdisjoint([*reads(node), *node.output]):
                node = renamed(node, renames)
            if node is None or (node.input and node.input[:1] == node.output[:1]):
                self._scope.replace(original, [])
            elif node is not original:
                self._scope.replace(original, [node])

    def _visit(self, node: NodeProto) -> NodeProto | None:
        """Return the node that takes this one's place, or None if it is dropped."""
        if not self._aliases.keys().isdisjoint(reads(node)):
            node = renamed(node, self._aliases)
        if node.domain not in STANDARD_DOMAINS or not node.output or any(subgraphs(node)):
            return node
        node = self._shortened(node)
        if (value := self._value_of(node)) is not None and node.output[0] not in self._scope.outputs:
            self._computed[node.output[0]] = value
            build = self._scope.builder(label(node))
            build.constant(value)
            return build.finish(node.output[0])[0] if len(build.nodes) == 1 else node
        equals = self._equal_values(node)
        if equals and self._fixed_names.isdisjoint(node.output):
            self._aliases.update(zip(node.output, equals, strict=True))
            return None
        self._producers[node.output[0]] = node
        return node

    def _constant(self, name: str) -> Array | None:
        return self._computed[name] if name in self._computed else self._scope.constant(name)

    def _value_of(self, node: NodeProto) -> Array | None:
        if is_op(node, "Shape") and not node.attribute:
            shape = self._scope.shape(node.input[0])
            return None if shape is None or None in shape else np.array(shape, np.int64)
        if not can_evaluate(node):
            return None
        inputs = []
        for name in node.input:
            inputs.append(self._constant(name) if name else None)
            if name and inputs[-1] is None:
                return None
        value = evaluate(node, inputs)
        if value is None or self._may_grow or value.size <= LARGE:
            return value
        private = (item for name, item in zip(node.input, inputs, strict=True) if self._scope.sole_consumer(name))
        return value if value.nbytes <= sum(item.nbytes for item in private if item is not None) else None

    def _shortened(self, node: NodeProto) -> NodeProto:
        """Skip a Cast or a Reshape where that makes no difference to its reader, and let two flips cancel."""
        before = self._producers.get(node.input[0]) if node.input else None
        if is_op(node, "Gather") and is_op(cast := self._producers.get(node.input[1]), "Cast") and cast is not None:
            is_wide = self._scope.dtype(cast.input[0]) == TensorProto.INT64
            return edited(node, [node.input[0], cast.input[0]]) if is_wide else node
        if before is None or before.op_type != node.op_type:
            return node
        if is_op(node, "Cast") and (self._scope.dtype(before.input[0]), attribute(before, "to")) in _LOSSLESS:
            return edited(node, before.input)
        if is_op(node, "Reshape") and (target := self._constant(node.input[1])) is not None and target.all():
            return edited(node, [before.input[0], node.input[1]])
        if is_op(node, "Slice") and (rank := len(self._scope.shape(node.input[0]) or ())):
            axes = flipped_axes(self._scope, node, rank)
            if axes and axes == flipped_axes(self._scope, before, rank):
                return helper.make_node("Identity", before.input[:1], node.output, node.name)
        return node

    def _equal_values(self, node: NodeProto) -> list[str] | None:
        """Return the earlier values that are sure to equal the node's outputs."""
        if self._changes_nothing(node):
            return [node.input[0]]
        # Runtimes fuse a quantizer only with a single reader.
        if traits_of(node).is_random or is_kind(node, Kind.QUANTIZER) or is_op(node, "Dropout", "Constant"):
            return None
        settings = sorted(item.SerializeToString() for item in node.attribute)
        key = (node.op_type, len(node.output), *map(self._identity_of, node.input), *settings)
        first = self._seen.setdefault(key, node)
        return None if first is node or not all([*first.output, *node.output]) else list(first.output)

    def _changes_nothing(self, node: NodeProto) -> bool:
        scope = self._scope
        if is_op(node, "Cast"):
            return bool(scope.dtype(node.input[0]) == attribute(node, "to"))
        if is_op(node, "Reshape", "Expand"):
            shape = scope.sizes.shape(node.input[0])
            return shape is not None and shape == scope.sizes.shape(node.output[0])
        if is_op(node, "Pad"):
            return set(integers(scope, node, "pads", 1) or ()) == {0}
        if is_op(node, "Slice") and (sizes := scope.shape(node.input[0])):
            return sliced_axes(scope, node, len(sizes)) == {}
        return is_op(node, "Identity") or (is_op(node, "Split") and len(node.output) == 1)

    def _identity_of(self, name: str) -> Hashable:
        """Return a key for an operand. A small constant is known by its value, since each handler makes its own."""
        shape = self._computed[name].shape if name in self._computed else self._scope.shape(name)
        is_small = shape is not None and np.prod([size or 0 for size in shape]) <= LARGE
        value = self._constant(name) if is_small else None
        return name if value is None or value.dtype == object else (value.dtype.str, value.shape, value.tobytes())

    def _drop_final_identities(self, results: list[tuple[NodeProto, NodeProto | None]]) -> dict[str, str]:
        """Return the renames by which the node before an output's Identity gives that output itself."""
        kept = [node for _, node in results if node is not None]
        made = {name for node in kept if not is_op(node, "Constant") for name in node.output} - self._fixed_names
        renames: dict[str, str] = {}
        for node in kept:
            if self._changes_nothing(node) and node.output[0] in self._scope.outputs and node.input[0] in made:
                made.remove(node.input[0])
                renames[node.input[0]] = node.output[0]
        return renames
