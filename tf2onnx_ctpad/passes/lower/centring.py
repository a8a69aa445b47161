"""Removing the centring that we put before a layer normalisation, where it protects nothing.

    LayerNormalization(y - mean(y)), y = x @ w + b  ->  LayerNormalization(x @ (w - mean(w)) + b - mean(b))

The centring is for kernels that get the variance from the mean of the squares. Those are accurate at a mean of zero,
which centred weights give at no cost.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, edited, is_op, label, optional_input
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.fuse.offsets import Axes, centring_axes, ignored_offsets
from tf2onnx_ctpad.passes.job import Job


class Carrier(NamedTuple):
    """A node whose result has a mean of zero once these of its constants have one."""

    node: NodeProto
    axes: dict[int, int]  # The axis to centre along, by the index of the input.


def centre_weights(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        ignored = ignored_offsets(scope)
        for node, axes in _needless_centrings(scope, ignored):
            if job.options.is_for_float16 and is_fused_with_its_sum(scope, node.input[0]):
                continue  # The normalisation would then need float32, and its Casts cost more than the centring.
            carriers = _carriers(scope, node.input[0], min(axes), ignored) if len(axes) == 1 else None
            if carriers:
                for carrier in carriers:
                    if not scope.is_replaced(carrier.node):  # Several normalisations can read one residual sum.
                        _centre(scope, carrier)
                scope.bypass(node, node.input[0])


def drop_centring(root: Scope, job: Job) -> None:
    """Drop it for the CUDA provider, whose LayerNormalization is accurate at any mean."""
    for scope in root.scopes():
        for node, _ in _needless_centrings(scope, ignored_offsets(scope)):
            if not is_fused_with_its_sum(scope, node.input[0]):
                scope.bypass(node, node.input[0])


def restore_centring(root: Scope) -> None:
    """Undo `drop_centring`. Below opset 17, a normalisation starts with a centring of its own that a Pow reads."""
    for scope, node in root.walk():
        value = next(iter(node.input), "")
        build = scope.builder(label(node))
        rank = len(scope.shape(value) or ())
        if not rank or centring_axes(scope, scope.producer(value)):
            continue
        axes = centring_axes(scope, node)
        if is_op(node, "LayerNormalization"):
            centred = _centred(build, value, range(attribute(node, "axis", -1) % rank, rank))
            scope.replace(node, [*build.nodes, edited(node, [centred, *node.input[1:]])])
        elif axes and any(is_op(reader, "Pow") for reader in scope.consumers(node.output[0])):
            _centred(build, build.like(node, node.input), sorted(axes))
            scope.replace(node, build.finish(node.output[0]))


def is_fused_with_its_sum(scope: Scope, value: str) -> bool:
    """Return whether the CUDA provider may make a layer normalisation of `value` into SkipLayerNormalization.

    That kernel is accurate neither at a large mean nor in float16. It takes a sum of two tensors, but not a bias.
    """
    total = scope.producer(value)
    if total is None or not is_op(total, "Add") or len(scope.shape(value) or ()) > 3:
        return False
    return all(len(scope.shape(term) or ()) != 1 for term in total.input)


def _centred(build: Builder, value: str, axes: Sequence[int]) -> str:
    return build.op("Sub", value, build.reduce("ReduceMean", value, list(axes)))


def _needless_centrings(scope: Scope, ignored: Mapping[str, Axes]) -> Iterator[tuple[NodeProto, Axes]]:
    """Yield each centring whose readers all subtract that mean again."""
    for node in scope.nodes:
        axes = centring_axes(scope, node)
        if axes and ignored.get(node.output[0]) == axes and scope.dtype(node.output[0]) == TensorProto.FLOAT:
            yield node, axes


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
            carriers.append(Carrier(node, axes))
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


def _centre(scope: Scope, carrier: Carrier) -> None:
    build = scope.builder(label(carrier.node))
    inputs = list(carrier.node.input)
    for index, axis in carrier.axes.items():
        value = np.asarray(scope.constant(inputs[index]))
        centred = value - value.mean(axis, np.float64, keepdims=True)
        inputs[index] = scope.store(build, inputs[index], centred.astype(value.dtype))
    scope.replace(carrier.node, [*build.nodes, edited(carrier.node, inputs)])
