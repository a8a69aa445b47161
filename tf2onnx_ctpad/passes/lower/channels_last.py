"""Keeping the CUDA provider's channels-last layout unbroken, and telling whether a network gains by it.

Under `prefer_nhwc=1` the provider runs convolutions and poolings channels last. It moves the Transposes around them
through the ops that suit any layout, until they cancel. Each other op in between costs a Transpose on both sides.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.ir.nodes import attribute, channels_first, channels_last, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.operands import nearest_scales, scales_index
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, apply_rules, known, require, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.job import Lowering
from tf2onnx_ctpad.shapes.traits import SHAPE_OPS, Kind
from tf2onnx_ctpad.targets import Feature

Held = Callable[[Scope], set[str]]
_RUN_CHANNELS_LAST = (
    *("Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("DepthToSpace", "SpaceToDepth", "LRN"),
)
_SUIT_ANY_LAYOUT = (
    *(Kind.ELEMENTWISE, Kind.CONCAT, Kind.SPLIT, Kind.SLICE, Kind.PAD, Kind.TILE, Kind.SOFTMAX, Kind.QUANTIZER),
    *(Kind.REDUCTION, Kind.ARG_REDUCTION),
)


def stays_channels_last(root: Scope, job: Lowering) -> bool:
    return job.has(Feature.CHANNELS_LAST) and why_it_adds_work(root) is None


def write_channels_last(root: Scope, job: Lowering) -> None:
    if stays_channels_last(root, job):
        apply_rules(root, [resize_channels_last, dense_as_convolution], held=functools.cache(held_channels_last))


def reshape_grey_inputs(root: Scope, job: Lowering) -> None:
    if not stays_channels_last(root, job):  # The provider would then cancel the Transpose.
        apply_rules(root, [reshape_grey_input])


def why_it_adds_work(root: Scope) -> str | None:
    """Return why the provider would do more work with the channels last and the biases fused than without."""
    added: Counter[str] = Counter()
    spared = 0
    for scope in root.scopes():
        chain = held_channels_last(scope)
        for node in scope.nodes:
            if is_kind(node, *SHAPE_OPS) and chain:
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


@rule(P.Resize("x"))
def resize_channels_last(op: Ops, node: Node, x: Value, held: Held) -> str | None:
    """Resize(x)  ->  Transpose(Resize(Transpose(x))), whose Transposes cancel those of the provider."""
    if not _is_movable_resize(node.scope, node.proto) or node.output not in held(node.scope):
        return None
    scales = np.asarray(nearest_scales(node.scope, node.proto))
    inputs = [op.transpose(x, channels_last(len(scales))), *node.inputs[1:]]
    inputs[scales_index(node.scope, node.proto)] = op.constant(scales[channels_last(len(scales))])
    return op.transpose(op.like(node.proto, inputs), channels_first(len(scales)))


@rule(P.Transpose(P.Add(P.MatMul("x", P.constant("w")), P.constant("b"))), dtypes=[TensorProto.FLOAT])
def dense_as_convolution(op: Ops, node: Node, x: Value, w: Value, b: Value, held: Held) -> str:
    """Transpose(x @ w + b)  ->  Conv(Transpose(x), w, b), since only a convolution's bias is fused."""
    perm = node.attribute("perm", [])
    require(3 <= len(perm) <= 5 and perm == channels_first(len(perm)), "it does not put the channels first")
    require(node.output in held(node.scope), "the provider does not hold it channels last")
    require((w.rank, b.rank) == (2, 1) and b.size(0) == w.size(1), "it is no plain dense layer")
    filters = np.expand_dims(known(w.constant, "its matrix").T, tuple(range(2, len(perm))))
    return op.Conv(op.transpose(x, perm), op.constant(filters, "weights"), b)


@rule(P.Transpose("x"))
def reshape_grey_input(op: Ops, node: Node, x: Value) -> str | None:
    """Transpose(x of [N, H, W, 1])  ->  Reshape(x, [N, 1, H, W]), which only renames memory, and is no copy."""
    if not node.scope.is_main_graph or x not in node.scope.inputs or x.rank < 4 or x.size(-1) != 1:
        return None
    require(node.attribute("perm") == channels_first(x.rank), "it does not put the channels first")
    require(any(user.is_op("Conv") for user in node.output.users), "no convolution reads it")
    sizes = [x.size(axis) or 0 for axis in range(1, x.rank - 1)]
    # A Reshape cannot move an unknown size to another axis.
    return op.reshape(x, [0, 1, *sizes]) if all(sizes) else op.squeeze(op.unsqueeze(x, [1]), [x.rank])
