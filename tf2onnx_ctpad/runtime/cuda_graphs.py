"""What keeps a model from running correctly as a CUDA graph, beyond the copies for which the provider refuses it.

A replay repeats the captured launches with the same arguments, and runs nothing on the host.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import NodeProto

from tf2onnx_ctpad.graph.nodes import is_op, optional_input, traits_of
from tf2onnx_ctpad.graph.scope import Scope

SIZED_BY_VALUES = ("NonZero", "Compress", "Unique", "NonMaxSuppression")


def obstacles_in_nodes(root: Scope) -> list[str]:
    found = ((scope, node, _obstacle(scope, node)) for scope, node in root.walk())
    return [f"{scope.name_of(node)!r} ({node.op_type}) {reason}" for scope, node, reason in found if reason]


def _obstacle(scope: Scope, node: NodeProto) -> str | None:
    if is_op(node, "If", "Loop", "Scan"):
        return "is control flow, which the host must steer"
    if traits_of(node).is_random or _drops_at_random(scope, node):
        return "is random, and every replay would repeat the same numbers"
    if is_op(node, *SIZED_BY_VALUES):
        return "has a size that depends on values, which the host must read"
    return None


def _drops_at_random(scope: Scope, node: NodeProto) -> bool:
    if not is_op(node, "Dropout") or not optional_input(node, 2):
        return False
    is_training = scope.constant(node.input[2])
    return is_training is None or bool(is_training)


def obstacles_on_the_host(names: Iterable[str], root: Scope) -> list[str]:
    """Describe the obstacles among `names`, the inputs and outputs in host memory. Unused inputs are harmless."""
    used = [name for name in names if root.is_read(name)]
    return [f"{name!r} is read or computed on the host, so a replay would keep its first value" for name in used]
