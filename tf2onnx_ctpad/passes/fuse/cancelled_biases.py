"""Dropping a bias that the normalisation behind it subtracts again.

InstanceNormalization(Conv(x, w, b))  ->  InstanceNormalization(Conv(x, w))
"""

from __future__ import annotations

from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import edited, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.fuse.offsets import Axes, ignored_offsets
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import Kind


def drop_cancelled_biases(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        ignored = ignored_offsets(scope)
        for node in scope.nodes:
            axes = ignored.get(next(iter(node.output), ""))
            if axes and is_op(node, "Add"):
                _drop_added_constant(scope, node, axes)
            elif axes and 1 not in axes and _has_bias(scope, node):
                carrier = edited(node, node.input[:2])
                carrier.name = scope.name_of(node)
                scope.replace(node, [carrier])


def _has_bias(scope: Scope, node: NodeProto) -> bool:
    """Zeros do not count: our op carries them on purpose, and folding drops them from any other."""
    if not is_kind(node, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION) or not optional_input(node, 2):
        return False
    bias = scope.constant(node.input[2])
    return bias is not None and bool(bias.any())


def _drop_added_constant(scope: Scope, node: NodeProto, axes: Axes) -> None:
    data, bias = sorted(node.input, key=scope.is_stored)
    shape, sizes = scope.shape(data), scope.shape(bias)
    if shape is None or sizes is None or len(sizes) > len(shape) or scope.constant(bias) is None:
        return
    placed = enumerate(sizes, len(shape) - len(sizes))
    if all(size == 1 or (axis not in axes and size == shape[axis]) for axis, size in placed):
        scope.bypass(node, data)
