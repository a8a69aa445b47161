"""Saving the Transpose with which a generator opens, by reordering the columns of the Dense before it.

Transpose(Reshape(MatMul(z, w), [-1, h, w, c]))  ->  Reshape(MatMul(z, reordered w), [-1, c, h, w])
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import (
    attribute,
    channels_first,
    channels_last,
    edited,
    is_kind,
    is_op,
    label,
    optional_input,
)
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.passes.layout.views import View
from tf2onnx_ctpad.passes.lower.channels_last import held_channels_last, stays_channels_last
from tf2onnx_ctpad.shapes.traits import Kind


def absorb_transposes(root: Scope, job: Job) -> None:
    # With the channels last, the provider cancels a Transpose to channels first, and adds one if there is none.
    is_cancelled = stays_channels_last(root, job)
    for scope, node in root.walk():
        perm = attribute(node, "perm", []) if is_op(node, "Transpose") else []
        if perm[:1] == [0] and not (is_cancelled and perm == channels_first(len(perm))):
            after, reshape = _trace(scope, node)
            if reshape is not None and _reorder(scope, reshape, after, perm, node.output[0]):
                scope.replace(node, [])


def open_channels_last(root: Scope, job: Job) -> None:
    """The reverse, for a file from which that Transpose is gone."""
    for scope in root.scopes() if stays_channels_last(root, job) else ():
        for name in sorted(held_channels_last(scope)):
            reshape, rank = scope.producer(name), len(scope.shape(name) or ())
            if reshape is not None and is_op(reshape, "Reshape") and rank > 2:
                build = scope.builder(label(reshape))
                last = build.name("channels_last")
                build.transpose(last, channels_first(rank))
                _reorder(scope, reshape, [], channels_last(rank), last, build.finish(name))


def _reorder(
    scope: Scope,
    reshape: NodeProto,
    after: list[NodeProto],
    perm: list[int],
    output: str,
    tail: Sequence[NodeProto] = (),
) -> bool:
    """Make `reshape` and the ops `after` it give their result transposed, as `output`. Return whether they can."""
    if not is_op(reshape, "Reshape"):
        return False
    before, dense = _trace(scope, reshape)
    if dense is None or not is_kind(dense, Kind.MATRIX_PRODUCT) or attribute(dense, "transB", 0):
        return False
    weights, target = scope.constant(dense.input[1]), scope.constant(reshape.input[1])
    bias = optional_input(dense, 2)
    if weights is None or weights.ndim != 2 or target is None or (bias and scope.constant(bias) is None):
        return False
    sizes = [int(size) for size in target[1:]]
    if len(target) != len(perm) or min(sizes, default=0) < 1 or math.prod(sizes) != weights.shape[1]:
        return False

    columns = np.arange(weights.shape[1]).reshape(1, *sizes).transpose(perm).ravel()
    permuted = View("", tuple(int(axis) for axis in np.argsort(perm)))
    operands = {}
    for node in (dense, *before, *after):
        for name in node.input[1:] if node is dense else node.input:
            if (value := scope.constant(name)) is not None and value.size > 1:
                moved = permuted.to_base(value) if any(node is other for other in after) else value
                if moved is None or (moved is value and value.ndim > 2):  # More axes would change the Reshape's input.
                    return False
                is_flat = moved is value and value.shape[-1] == len(columns)
                operands[id(node), name] = value[..., columns] if is_flat else moved
    operands[id(reshape), reshape.input[1]] = target[perm]

    for node in (dense, *before, reshape, *after):
        build = scope.builder(label(node))
        keys = [(id(node), name) for name in node.input]
        inputs = [scope.store(build, key[1], operands[key]) if key in operands else key[1] for key in keys]
        is_last = node is (*after, reshape)[0]
        changed = [edited(node, inputs, [output]), *tail] if is_last else [edited(node, inputs)]
        scope.replace(node, [*build.nodes, *changed])
        scope.forget_shape(node.output[0])
    return True


def _trace(scope: Scope, node: NodeProto) -> tuple[list[NodeProto], NodeProto | None]:
    """Walk up from `node` through elementwise ops with constant operands. Return them, and the node above them."""
    passed: list[NodeProto] = []
    value = node.input[0]
    while scope.sole_consumer(value) is not None and (producer := scope.producer(value)) is not None:
        if not is_kind(producer, Kind.ELEMENTWISE):
            return passed, producer
        variable = [name for name in producer.input if name and scope.constant(name) is None]
        if len(variable) != 1:
            break
        passed.append(producer)
        value = variable[0]
    return [], None
