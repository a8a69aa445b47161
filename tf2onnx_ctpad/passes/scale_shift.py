"""Merging a scale and a shift for each channel that no convolution can take in.

Add(Mul(x, scale), shift)  ->  BatchNormalization(x, scale, shift)
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.nodes import attribute, channels_first, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.fuse.scales import Affine, affine_step
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.passes.lower.cuda import MOST_NORMALISED_AXES

# Scaling before a large shift is taken off would round away digits that the source keeps.
_MOST_CANCELLED = 16


def merge_scales_and_shifts(root: Scope, job: Job) -> None:
    merged: set[int] = set()
    for scope, node in root.walk():
        if id(node) not in merged and is_op(node, "Add", "Sub", "Mul", "Div", "BatchNormalization"):
            value = next((name for name in node.input if scope.constant(name) is None), "")
            shape = scope.shape(value) or ()
            if 2 < len(shape) <= MOST_NORMALISED_AXES and scope.dtype(value) == TensorProto.FLOAT:
                merged.update(map(id, _merge(scope, node, value, 1) or _merge(scope, node, value, len(shape) - 1)))


def _merge(scope: Scope, first: NodeProto, source: str, axis: int) -> list[NodeProto]:
    """Return the nodes that were replaced. Channels may be last if a Transpose then puts them first."""
    shape = scope.shape(source) or ()
    channels = shape[axis] or 0
    total = Affine(np.ones(channels), np.zeros(channels))
    chain: list[NodeProto] = []
    value = source
    node: NodeProto | None = first
    while node is not None and (step := affine_step(scope, node, value, channels, len(shape), axis)):
        if not _keeps_digits(total, step):
            break
        total = total.then(step)
        chain.append(node)
        value = node.output[0]
        node = scope.sole_consumer(value)
    if len(chain) < 2 or not channels or (np.ptp(total.scale) == 0 and np.ptp(total.shift) == 0):
        return []  # With scalars it is part of some activation, which a runtime may know as it is.
    build = scope.builder(label(first))
    if axis != 1:
        node = scope.sole_consumer(value)
        if node is None or not is_op(node, "Transpose") or attribute(node, "perm") != channels_first(len(shape)):
            return []
        chain.append(node)
        source = build.transpose(source, channels_first(len(shape)))
    build.scale_and_shift(source, total.scale.astype(np.float32), total.shift.astype(np.float32))
    for node in chain:
        scope.replace(node, build.finish(node.output[0]) if node is chain[-1] else [])
    return chain


def _keeps_digits(total: Affine, step: Affine) -> bool:
    with np.errstate(all="ignore"):
        after = total.then(step)
        sizes = np.abs(np.concatenate([after.scale, after.shift]))
        is_in_range = (((sizes > 1e-30) & (sizes < 1e30)) | (sizes == 0)).all()
        return bool(is_in_range and (np.abs(total.shift * step.scale) <= _MOST_CANCELLED).all())
