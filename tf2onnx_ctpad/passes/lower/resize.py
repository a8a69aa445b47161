"""onnxruntime's optimiser moves a Transpose to channels last behind a Resize, which then cannot interpolate.

This Reshape only renames memory, and stops it.

    Resize(Transpose(x, [0, 2, 3, 1]))  ->  Resize(Reshape(Transpose(x, [0, 2, 3, 1]), [0, 0, 0, 0]))
"""

from __future__ import annotations

from onnx import NodeProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, channels_last, is_op
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value

_SAME_SHAPE = [0, 0, 0, 0]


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
