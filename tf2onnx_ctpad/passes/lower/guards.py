"""Reshapes that only rename memory, and keep onnxruntime from a fault in the node behind them.

    LSTM(x, ...)                        ->  LSTM(Reshape(x, [0, 0, -1]), ...)
    Resize(Transpose(x, [0, 2, 3, 1]))  ->  Resize(Reshape(Transpose(x, [0, 2, 3, 1]), [0, 0, 0, 0]))

The first makes an empty input an ordinary error. The second stops the optimiser from moving the Transpose behind the
Resize, which then cannot interpolate.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, channels_last, edited, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.operands import integers
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.shapes.traits import Kind

_TARGET = [0, 0, -1]
_SAME_SHAPE = [0, 0, 0, 0]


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


def follows_a_transpose(scope: Scope, node: NodeProto) -> bool:
    before = scope.producer(node.input[0]) if is_op(node, "Resize") else None
    if before is None or not is_op(before, "Transpose") or attribute(before, "perm") != channels_last(4):
        return False
    keeps_last_axis = scope.sizes.dimension(node.input[0], 3) == scope.sizes.dimension(node.output[0], 3)
    return attribute(node, "mode", b"nearest") != b"nearest" and not keeps_last_axis


def keep_apart(scope: Scope, node: NodeProto, build: Builder) -> None:
    build.like(node, [build.reshape(node.input[0], _SAME_SHAPE), *node.input[1:]], name=scope.name_of(node))


@rule(P.Resize(P.Reshape("x").named("view")), shared=True)
def drop_reshape(op: Ops, node: Node, view: Node, x: Value) -> str | None:
    is_ours = (
        view.integers("shape", 1) == _SAME_SHAPE and x.rank == len(_SAME_SHAPE) and not view.attribute("allowzero")
    )
    return op.like(node.proto, [x, *node.inputs[1:]]) if is_ours else None
