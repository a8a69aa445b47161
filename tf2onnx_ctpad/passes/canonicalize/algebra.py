"""Dropping nodes that undo or repeat the work of the one before. Each rule returns the value that its node equals."""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import attribute, edited, is_kind, is_op
from tf2onnx_ctpad.ir.operands import filling
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import RESHAPING


def simplify_algebra(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if equal := next(filter(None, (rule(scope, node) for rule in _RULES)), None):
            scope.bypass(node, equal)
        elif is_op(node, "Gather") and scope.opset >= 11 and (indices := _unwrapped_indices(scope, node)):
            scope.replace(node, [edited(node, [node.input[0], indices])])


def _repeated(scope: Scope, node: NodeProto) -> str | None:
    """Relu(Relu(x))  ->  Relu(x)"""
    is_idempotent = is_op(node, "Relu", "Abs", "Floor", "Ceil", "Round")
    return node.input[0] if is_idempotent and is_op(scope.producer(node.input[0]), node.op_type) else None


def _neutral_operand(scope: Scope, node: NodeProto) -> str | None:
    """x * 1  ->  x. A vector of ones stays, since runtimes fuse a normalisation only with its scale."""
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    for x, other in (node.input, node.input[::-1])[: 2 if is_op(node, "Add", "Mul") else 1]:
        if scope.is_stored(other) and scope.shape(other) == () and filling(scope, other) == is_op(node, "Mul", "Div"):
            return str(x)
    return None


def _reshaped_back(scope: Scope, node: NodeProto) -> str | None:
    """Unsqueeze(Squeeze(x))  ->  x"""
    before = scope.producer(node.input[0]) if is_kind(node, *RESHAPING) else None
    while before is not None and is_kind(before, *RESHAPING):
        shape = scope.sizes.shape(before.input[0])
        if shape is not None and shape == scope.sizes.shape(node.output[0]):
            return before.input[0]
        before = scope.producer(before.input[0])
    return None


def _joined_again(scope: Scope, node: NodeProto) -> str | None:
    """Concat(Split(x))  ->  x"""
    split = scope.producer(node.input[0]) if is_op(node, "Concat") else None
    if split is None or not is_op(split, "Split") or split.output != node.input:
        return None
    rank = len(scope.shape(split.input[0]) or ())
    return split.input[0] if rank and attribute(split, "axis", 0) % rank == attribute(node, "axis") % rank else None


_RULES: list[Callable[[Scope, NodeProto], str | None]] = [_repeated, _neutral_operand, _reshaped_back, _joined_again]


def _unwrapped_indices(scope: Scope, gather: NodeProto) -> str | None:
    """Gather(x, Where(i < 0, i + len(x), i))  ->  Gather(x, i). Keras 3 spells every lookup so."""
    choice = scope.producer(gather.input[1])
    if choice is None or not is_op(choice, "Where"):
        return None
    test, shifted, indices = scope.producer(choice.input[0]), scope.producer(choice.input[1]), choice.input[2]
    if test is None or shifted is None or not is_op(test, "Less") or not is_op(shifted, "Add"):
        return None
    if test.input[0] != indices or indices not in shifted.input or scope.sizes.integers(test.input[1]) != [0]:
        return None
    shape, shift = scope.sizes.shape(gather.input[0]), scope.sizes.values(shifted.input[shifted.input[0] == indices])
    are_scalars = shift is not None and shift.shape == scope.shape(test.input[1]) == ()
    return (
        indices
        if shape and shift is not None and are_scalars and shift.item() == shape[attribute(gather, "axis", 0)]
        else None
    )
