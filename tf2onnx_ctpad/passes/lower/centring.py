"""Centring the input of a layer normalisation, for kernels that get the variance from the mean of the squares.

    LayerNormalization(y)                     ->  LayerNormalization(y - mean(y))
    LayerNormalization(y), y = x @ w + b      ->  LayerNormalization(x @ (w - mean(w)) + b - mean(b)), at no cost

On the CPU, onnxruntime up to 1.26 is otherwise 2% off at a mean of 100 deviations, and NaN at 1,000. The CUDA
provider's LayerNormalization is accurate at any mean.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.nodes import attribute, edited, is_op, optional_input
from tf2onnx_ctpad.ir.rules import Ops, log, replace_constants
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.fuse.offsets import Axes, centring_axes, ignored_offsets
from tf2onnx_ctpad.passes.job import Lowering
from tf2onnx_ctpad.targets import Feature


class Carrier(NamedTuple):
    """A node whose result has a mean of zero once these of its constants have one."""

    node: Node
    axes: dict[int, int]  # The axis to centre along, by the index of the input.


def centre_normalisations(root: Scope, job: Lowering) -> None:
    for scope in root.scopes():
        ignored = ignored_offsets(scope)
        for node in (Node(scope, proto) for proto in scope.nodes):
            x, axes = node.input(0), centring_axes(scope, node.proto)
            if axes and ignored.get(node.output) == axes:  # It is a centring whose readers subtract that mean again.
                if x.dtype == TensorProto.FLOAT and _does_without(x, axes, ignored, job):
                    scope.bypass(node.proto, x)
                    log(scope, f"centre_normalisations drops {node.name!r}")
            elif job.adds_centring and (axes := _uncentred_axes(node)) and not _does_without(x, axes, ignored, job):
                _add_centring(node, sorted(axes))


def _uncentred_axes(node: Node) -> Axes | None:
    """Return the axes of a layer normalisation that starts at `node`. Below opset 17, runtimes fuse one from a Sub."""
    x = node.input(0)
    if node.is_op("LayerNormalization"):
        first = node.attribute("axis", -1)
        axes = frozenset(range(first % x.rank, x.rank) if x.rank else range(first, 0))
    elif node.is_op("Sub") and {"Pow", "Div"} <= {user.op_type for user in node.output.users}:
        axes = centring_axes(node.scope, node.proto) or frozenset()
    else:
        return None
    return None if axes == centring_axes(x.scope, x.scope.producer(x)) else axes


def _does_without(x: Value, axes: Axes, ignored: Mapping[str, Axes], job: Lowering) -> bool:
    """Return whether `x` needs no centring node, and centre its weights where that is the reason."""
    is_fused = is_fused_with_its_sum(x.scope, x)
    if is_fused and job.is_for_float16:  # The normalisation would need float32, and its Casts cost more than this.
        return False
    carriers = _carriers(x.scope, x, min(axes), ignored) if len(axes) == 1 and x.dtype == TensorProto.FLOAT else None
    for node, by_input in carriers or ():
        if not node.is_replaced:  # Several normalisations can read one residual sum.
            values = {index: np.asarray(node.input(index).constant) for index in by_input}
            means = {index: own.mean(by_input[index], np.float64, keepdims=True) for index, own in values.items()}
            replace_constants(node, {index: (own - means[index]).astype(own.dtype) for index, own in values.items()})
    return bool(carriers) or (job.has(Feature.GPU_ONLY) and not is_fused)


def _add_centring(node: Node, axes: list[int]) -> None:
    op, x = Ops(node), node.input(0)
    log(node.scope, f"centre_normalisations centres the input of {node.name!r}")
    if axes == [x.rank - 1] and x.dtype == TensorProto.FLOAT and (count := x.size(-1)):
        # This is several times as fast as ReduceMean, and any shift near the mean will do.
        centred = op.Sub(x, op.MatMul(x, op.constant(np.full((count, 1), 1 / count, np.float32))))
    else:
        centred = op.Sub(x, op.reduce("ReduceMean", x, axes))
    others = (
        [op.reduce("ReduceMean", centred, [axis - x.rank for axis in axes])] if node.is_op("Sub") else node.inputs[1:]
    )
    node.scope.replace(node.proto, [*op.nodes, edited(node.proto, [centred, *others])])


def is_fused_with_its_sum(scope: Scope, value: str) -> bool:
    """Return whether the CUDA provider may make a layer normalisation of `value` into SkipLayerNormalization.

    That kernel is accurate neither at a large mean nor in float16. It takes a sum of two tensors, but not a bias.
    """
    total = scope.producer(value)
    if total is None or not is_op(total, "Add") or len(scope.shape(value) or ()) > 3:
        return False
    return all(len(scope.shape(term) or ()) != 1 for term in total.input)


def _carriers(scope: Scope, value: str, axis: int, ignored: Mapping[str, Axes]) -> list[Carrier] | None:
    """Return the nodes to centre so that `value` has a mean of zero along `axis`, if nothing else would change."""
    carriers = []
    pending, seen = [(value, axis)], set()
    while pending:
        name, axis = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        node, shape = scope.producer(name), scope.shape(name)
        if node is None or not shape or ignored.get(name) != frozenset([axis]):
            return None
        if is_op(node, "Transpose") and (perm := attribute(node, "perm")):
            pending.append((node.input[0], perm[axis]))
            continue
        axes = _constants_to_centre(scope, node, axis, len(shape))
        if axes is None or any(scope.constant(node.input[index]) is None for index in axes):
            return None
        if is_op(node, "Add"):
            pending += [(term, axis) for index, term in enumerate(node.input) if index not in axes]
        if axes:
            carriers.append(Carrier(Node(scope, node), axes))
    return carriers


def _constants_to_centre(scope: Scope, node: NodeProto, axis: int, rank: int) -> dict[int, int] | None:
    if is_op(node, "Add"):
        stored = [index for index, name in enumerate(node.input) if scope.is_stored(name)]
        has_the_axis = all(len(scope.shape(node.input[index]) or ()) >= rank - axis for index in stored)
        return dict.fromkeys(stored, axis - rank) if has_the_axis else None
    if is_op(node, "MatMul") and axis == rank - 1 and len(scope.shape(node.input[1]) or ()) == 2:
        return {1: 1}
    if is_op(node, "Conv", "ConvTranspose") and axis == 1 and attribute(node, "group", 1) == 1:
        weights = {1: 0 if node.op_type == "Conv" else 1}
        return weights | {2: 0} if optional_input(node, 2) else weights
    return None
