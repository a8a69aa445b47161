"""Keeping the CUDA provider's channels-last layout unbroken, and telling whether a network gains by it.

Under `prefer_nhwc=1` the provider runs convolutions and poolings channels last. It moves the Transposes around them
through the ops that suit any layout, until they cancel. Each other op in between costs a Transpose on both sides.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.ir.nodes import attribute, channels_first, channels_last, is_kind, is_op, label, optional_input
from tf2onnx_ctpad.ir.operands import nearest_scales, scales_index
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import MEASURING, Kind
from tf2onnx_ctpad.targets import Feature

_RUN_CHANNELS_LAST = (
    *("Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("DepthToSpace", "SpaceToDepth", "LRN"),
)
_SUIT_ANY_LAYOUT = (
    *(Kind.ELEMENTWISE, Kind.CONCAT, Kind.SPLIT, Kind.SLICE, Kind.PAD, Kind.TILE, Kind.SOFTMAX, Kind.QUANTIZER),
    *(Kind.REDUCTION, Kind.ARG_REDUCTION),
)


def stays_channels_last(root: Scope, job: Job) -> bool:
    return job.options.has(Feature.CHANNELS_LAST) and why_it_loses(root) is None


def write_channels_last(root: Scope, job: Job) -> None:
    for scope in root.scopes() if stays_channels_last(root, job) else ():
        chain = held_channels_last(scope)
        for node in scope.nodes:
            if _is_movable_resize(scope, node) and node.output[0] in chain:
                _resize_channels_last(scope, node)
            elif is_op(node, "Transpose") and node.output[0] in chain:
                _dense_as_convolution(scope, node)


def why_it_loses(root: Scope) -> str | None:
    """Return why the provider would do more work with the channels last and the biases fused than without."""
    added: Counter[str] = Counter()
    spared = 0
    for scope in root.scopes():
        chain = held_channels_last(scope)
        for node in scope.nodes:
            if is_kind(node, *MEASURING) and chain:
                return f"the sizes that it computes from {scope.name_of(node)!r} would be copied to the GPU and back"
            if node.domain == DOMAIN:
                return "our op runs channels first, and its bias cannot be fused"
            spared += is_op(node, "Conv") and bool(optional_input(node, 2))
        for name in chain:
            for neighbours in ([scope.producer(name)], [*scope.consumers(name), *[None] * (name in scope.outputs)]):
                spared += sum(_cancels(node) for node in neighbours)
                others = [node for node in neighbours if not (_cancels(node) or _keeps_the_chain(scope, node))]
                added.update(node.op_type if node else "the model's inputs and outputs" for node in others[:1])
    if added.total() <= spared:
        return None
    return f"it would need about {added.total()} Transposes, most of them around {added.most_common(1)[0][0]}"


def held_channels_last(scope: Scope) -> set[str]:
    """Return the values that the provider would hold channels last."""
    layers = [node for node in scope.nodes if is_op(node, *_RUN_CHANNELS_LAST)]
    pending = [name for node in layers for name in (*node.input[:1], *node.output[:1])]
    found: set[str] = set()
    while pending:
        name = pending.pop()
        if name in found:
            continue
        found.add(name)
        rank = len(scope.shape(name) or ())
        for node in (scope.producer(name), *scope.consumers(name)):
            if node is not None and _suits_any_layout(scope, node):
                values = (other for other in (*node.input, *node.output) if other and not scope.is_stored(other))
                pending += [other for other in values if len(scope.shape(other) or ()) == rank]
    return found


def _suits_any_layout(scope: Scope, node: NodeProto) -> bool:
    return is_kind(node, *_SUIT_ANY_LAYOUT) or _is_movable_resize(scope, node)


def _keeps_the_chain(scope: Scope, node: NodeProto | None) -> bool:
    return node is not None and (is_op(node, *_RUN_CHANNELS_LAST) or _suits_any_layout(scope, node))


def _cancels(node: NodeProto | None) -> bool:
    perm = attribute(node, "perm", []) if node is not None and is_op(node, "Transpose") else []
    return perm in (channels_first(len(perm)), channels_last(len(perm)))


def _is_movable_resize(scope: Scope, node: NodeProto) -> bool:
    """The provider's other kinds of Resize work only on the last axes."""
    scales = nearest_scales(scope, node) if is_op(node, "Resize") else None
    return scales is not None and len(scales) > 2 and scales[0] == scales[1] == 1 and scales[-1] != 1


def _resize_channels_last(scope: Scope, node: NodeProto) -> None:
    """Resize(x)  ->  Transpose(Resize(Transpose(x))), whose Transposes cancel those of the provider."""
    scales = np.asarray(nearest_scales(scope, node))
    build = scope.builder(label(node))
    inputs = list(node.input)
    inputs[0] = build.transpose(node.input[0], channels_last(len(scales)))
    inputs[scales_index(scope, node)] = build.constant(scales[channels_last(len(scales))])
    build.transpose(build.like(node, inputs), channels_first(len(scales)))
    scope.replace(node, build.finish(node.output[0]))


def _dense_as_convolution(scope: Scope, transpose: NodeProto) -> None:
    """Transpose(x @ w + b)  ->  Conv(Transpose(x), w, b), since only a convolution's bias is fused."""
    perm = attribute(transpose, "perm", [])
    add = scope.producer(transpose.input[0]) if scope.sole_consumer(transpose.input[0]) else None
    if add is None or not is_op(add, "Add") or not 3 <= len(perm) <= 5 or perm != channels_first(len(perm)):
        return
    product, bias_name = sorted(add.input, key=scope.is_stored)
    dense = scope.producer(product) if scope.sole_consumer(product) else None
    if dense is None or not is_op(dense, "MatMul") or scope.dtype(product) != TensorProto.FLOAT:
        return
    weights, bias = scope.constant(dense.input[1]), scope.constant(bias_name)
    if weights is None or bias is None or weights.ndim != 2 or bias.shape != weights.shape[1:]:
        return
    build = scope.builder(label(dense))
    filters = build.constant(weights.T.reshape(*weights.T.shape, *[1] * (len(perm) - 2)), "weights")
    build.op("Conv", build.transpose(dense.input[0], perm), filters, bias_name)
    scope.replace(transpose, build.finish(transpose.output[0]))
