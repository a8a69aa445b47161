"""Saving the Transpose with which a generator opens, by reordering the columns of the Dense before it.

Transpose(Reshape(MatMul(z, w), [-1, h, w, c]))  ->  Reshape(MatMul(z, reordered w), [-1, c, h, w])
"""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto

from tf2onnx_ctpad.graph.nodes import attribute, edited, is_kind, is_op, label, optional_input
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.passes.views import View
from tf2onnx_ctpad.symbolic.traits import Kind


def absorb_transposes(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        _absorb(scope, node)


def _absorb(scope: Scope, transpose: NodeProto) -> None:
    if not is_op(transpose, "Transpose") or (perm := attribute(transpose, "perm", []))[:1] != [0]:
        return
    after, reshape = _trace(scope, transpose)
    if reshape is None or not is_op(reshape, "Reshape"):
        return
    before, dense = _trace(scope, reshape)
    if dense is None or not is_kind(dense, Kind.MATRIX_PRODUCT) or attribute(dense, "transB", 0):
        return
    weights, target = scope.constant(dense.input[1]), scope.constant(reshape.input[1])
    bias = optional_input(dense, 2)
    if weights is None or weights.ndim != 2 or target is None or (bias and scope.constant(bias) is None):
        return
    sizes = [int(size) for size in target[1:]]
    if len(target) != len(perm) or min(sizes, default=0) < 1 or math.prod(sizes) != weights.shape[1]:
        return

    columns = np.arange(weights.shape[1]).reshape(1, *sizes).transpose(perm).ravel()
    permuted = View("", tuple(int(axis) for axis in np.argsort(perm)))
    operands = {}
    for node in (dense, *before, *after):
        for name in node.input[1:] if node is dense else node.input:
            if (value := scope.constant(name)) is not None and value.size > 1:
                moved = permuted.to_base(value) if any(node is other for other in after) else value
                if moved is None or (moved is value and value.ndim > 2):  # More axes would change the Reshape's input.
                    return
                is_flat = moved is value and value.shape[-1] == len(columns)
                operands[id(node), name] = value[..., columns] if is_flat else moved
    operands[id(reshape), reshape.input[1]] = target[perm]

    for node in (dense, *before, reshape, *after):
        build = scope.builder(label(node))
        keys = [(id(node), name) for name in node.input]
        inputs = [scope.store(build, key[1], operands[key]) if key in operands else key[1] for key in keys]
        outputs = transpose.output if node.output[0] == transpose.input[0] else node.output
        scope.replace(node, [*build.nodes, edited(node, inputs, outputs)])
        scope.forget_shape(node.output[0])
    scope.replace(transpose, [])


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
