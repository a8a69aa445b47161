"""The nodes that give other numbers in each run."""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.nodes import all_nodes, is_op, optional_input, traits_of
from tf2onnx_ctpad.ir.scope import Scope

_MOST_NAMES = 6


def is_random(scope: Scope, node: NodeProto) -> bool:
    if not is_op(node, "Dropout") or not optional_input(node, 2):
        return traits_of(node).is_random
    is_training = scope.constant(node.input[2])
    return is_training is None or bool(is_training)


def random_ops_notice(model: ModelProto) -> str | None:
    if not any(traits_of(node).is_random or is_op(node, "Dropout") for node in all_nodes(model)):
        return None
    found = (scope.name_of(node) for scope, node in graph_of(model).walk() if is_random(scope, node))
    names = list(dict.fromkeys(repr(name.partition("/ctpad_")[0]) for name in found))
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES} more"]
    advice = "If that is augmentation or dropout, export a function that calls the model with training=False."
    return f"Each run gives other outputs, through the random ops {', '.join(names)}. {advice}" if names else None
