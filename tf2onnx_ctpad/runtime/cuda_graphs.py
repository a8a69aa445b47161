"""What keeps a model from running correctly as a CUDA graph, beyond the copies for which the provider refuses it.

A replay repeats the captured launches with the same arguments, and runs nothing on the host.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.nodes import is_op
from tf2onnx_ctpad.ir.random_ops import is_random
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.runtime.availability import LAST_WITH_OLD_FAULTS

SIZED_BY_VALUES = ("NonZero", "Compress", "Unique", "NonMaxSuppression")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_LAST_WITH_UNCHECKED_MOD = (1, 26)


def obstacles_in_nodes(root: Scope, release: tuple[int, ...] | None = None) -> list[str]:
    """Return the obstacles in that release of onnxruntime, or without one, in any."""
    found = ((scope, node, _obstacle(scope, node) or _fault(scope, node, release)) for scope, node in root.walk())
    return [f"{scope.name_of(node)!r} ({node.op_type}) {reason}" for scope, node, reason in found if reason]


def release_faults(root: Scope, release: tuple[int, ...]) -> list[str]:
    """Return the obstacles that only some releases have."""
    return [reason for scope, node in root.walk() if (reason := _fault(scope, node, release))]


def _obstacle(scope: Scope, node: NodeProto) -> str | None:
    if is_op(node, "If", "Loop", "Scan"):
        return "is control flow, which the host must steer"
    if is_random(scope, node):
        return "is random, and every replay would repeat the same numbers"
    if is_op(node, *SIZED_BY_VALUES):
        return "has a size that depends on values, which the host must read"
    return None


def _fault(scope: Scope, node: NodeProto, release: tuple[int, ...] | None) -> str | None:
    if not is_op(node, "GatherND", "Mod") or _is_size_arithmetic(scope, node):
        return None
    if is_op(node, "GatherND") and (release is None or release <= LAST_WITH_OLD_FAULTS):
        return "reads freed host memory at each replay in onnxruntime 1.23 and 1.26"
    is_checked = is_op(node, "Mod") and scope.dtype(node.input[1]) not in _FLOATS and not scope.is_stored(node.input[1])
    if is_checked and (release is None or release > _LAST_WITH_UNCHECKED_MOD):
        return "has a computed divisor, which onnxruntime 1.32 must read on the host"
    return None


def _is_size_arithmetic(scope: Scope, node: NodeProto) -> bool:
    values = scope.sizes.values(node.output[0])
    return values is not None and all(size.is_from_shapes for size in values.ravel())


def obstacles_on_the_host(names: Iterable[str], root: Scope) -> list[str]:
    """Describe the obstacles among `names`, the inputs and outputs in host memory. Unused inputs are harmless."""
    used = [name for name in names if root.is_read(name)]
    return [f"{name!r} is read or computed on the host, so a replay would keep its first value" for name in used]
