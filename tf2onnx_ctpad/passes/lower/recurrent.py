"""An empty input to a recurrent node. This Reshape only renames memory, and fails with an ordinary error on one.

LSTM(x, ...)  ->  LSTM(Reshape(x, [0, 0, -1]), ...)
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import edited, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.operands import integers
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.shapes.traits import Kind

_TARGET = [0, 0, -1]


def _guard(scope: Scope, node: NodeProto) -> NodeProto | None:
    before = scope.producer(node.input[0]) if is_kind(node, Kind.RECURRENT) else None
    return before if before and is_op(before, "Reshape") and integers(scope, before, "shape", 1) == _TARGET else None


def may_get_an_empty_input(scope: Scope, node: NodeProto) -> bool:
    is_at_risk = is_op(node, "LSTM", "GRU") or (is_op(node, "RNN") and bool(optional_input(node, 5)))
    return is_at_risk and not all((scope.shape(node.input[0]) or [None])[:2]) and not _guard(scope, node)


def refuse_empty_inputs(scope: Scope, nodes: Sequence[NodeProto]) -> None:
    for node in nodes:
        build = scope.builder(f"{scope.name_of(node)}/lowered")
        guarded = build.op("Reshape", node.input[0], build.integers(_TARGET), role="input_must_not_be_empty")
        scope.replace(node, [*build.nodes, edited(node, [guarded, *node.input[1:]])])


@rule(P[Kind.RECURRENT](P.Reshape("x")), shared=True)
def drop_guard(op: Ops, node: Node, x: Value) -> list[str] | None:
    is_ours = _guard(node.scope, node.proto) and x.rank == len(_TARGET)
    return op.rewired(node, [x, *node.inputs[1:]]) if is_ours else None
