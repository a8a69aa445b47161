"""Folding scales, biases and BatchNormalization into the layer before them, or else into one node.

    Conv(x, w, b) * scale + shift  ->  Conv(x, w * scale, b * scale + shift)
    (x @ w + b) * scale + shift    ->  x @ (w * scale) + (b * scale + shift)
    x * scale + shift              ->  BatchNormalization(x, scale, shift)

A step is folded only where that is exact up to rounding: the value has one reader, the operand is the same at every
position of a channel, nothing is quantized, and the new weights fit their type.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.nodes import Array, channels_first, edited, label
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, known, log, require, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value, nodes_of
from tf2onnx_ctpad.passes.fourier_layers import is_fourier_layer
from tf2onnx_ctpad.passes.fuse.affine import STEPS, Affine, affine_step
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import RESHAPING, Kind

_FLOAT_TYPES: dict[int, Any] = {
    TensorProto.FLOAT16: np.float16,
    TensorProto.FLOAT: np.float32,
    TensorProto.DOUBLE: float,
}
_MOST_AXES = 5  # cuDNN's batch normalisation takes no higher rank.
_MOST_CANCELLED = 16  # Scaling before a larger shift is taken off would round away digits that the source keeps.
_LARGEST_SCALAR = 1e3  # Within this and its reciprocal, weights keep their digits in float16 too.


class Link(NamedTuple):
    node: Node
    step: Affine | None  # A spatial crop has none.


def fold_scales(root: Scope, job: Job) -> None:
    """A transposed convolution gets no bias here, since some targets want that as an Add."""
    for node in nodes_of(root):
        if node.is_kind(Kind.TRANSPOSED_CONVOLUTION):
            job.folded_nodes[node.scope.place, node.name] += fold_into(node, takes_bias=bool(node.input(2)))
        elif node.is_op("Conv", "MatMul"):
            fold_into(node, takes_bias=node.is_op("Conv"))
        elif node.is_op(*STEPS) and not node.is_replaced:
            _merge_steps(node)


def fold_into(layer: Node, takes_bias: bool) -> int:
    """Fold what follows a convolution or a dense layer. Return how many nodes that saves."""
    w, b, is_dense = layer.input(1), layer.input(2), layer.is_op("MatMul")
    channels, dtype, bias = _channels(layer), _FLOAT_TYPES.get(w.dtype), b.constant if b else np.zeros(1)
    if not channels or not dtype or bias is None:
        return 0
    rank = layer.output.rank if is_dense else w.rank
    axis = rank - 1 if is_dense else 1
    is_quantized = w.producer and w.producer.is_op("DequantizeLinear")
    # A quantized forward convolution may take a bias, and nothing more: its weights are not constant to us.
    chain = [] if is_quantized and (b or not layer.is_op("Conv")) else _chain(layer.output, channels, rank, axis)
    is_scaled = any(link.step and (link.step.scale != 1).any() for link in chain)
    weights = w.constant if is_scaled else None  # Reading them takes time.
    by_channel = None if weights is None else _by_channel(layer, weights)
    start = Affine(np.ones(channels), np.zeros(channels) + bias)
    found = len([link for link in chain if link.step])
    chain, total = _part_that_fits(chain, start, _fitting(by_channel, dtype))
    steps = [link.node.op_type for link in chain if link.step]
    if len(steps) < found:
        log(layer.scope, f"fold_scales leaves a step behind {layer.name!r}: its weights are computed, or would not fit")
    leaves_an_add = not takes_bias and bool(total.shift.any())
    drops_zeros = b and not total.shift.any()  # They only cost time.
    if is_dense and (not np.ptp(total.scale) or is_fourier_layer(layer.scope, layer.proto)):
        return 0  # Scaled, a Fourier transform might no longer be known as one.
    if steps == ["Add"] * leaves_an_add and not drops_zeros:
        return 0

    scope, build, inputs = layer.scope, layer.scope.builder(label(layer.proto)), list[str](layer.inputs[:2])
    if weights is not None and by_channel is not None and (total.scale != 1).any():
        scaled = by_channel * total.scale.reshape(len(by_channel), 1, -1, 1)
        inputs[1] = scope.store(build, w, scaled.astype(dtype).reshape(weights.shape))
    if takes_bias and total.shift.any():
        inputs.append(scope.store(build, b, total.shift.astype(dtype)))
    last = edited(layer.proto, inputs)
    last.name = layer.name
    scope.replace(layer.proto, [*build.nodes, last])
    for link in chain:
        node, build = link.node.proto, scope.builder(label(layer.proto))
        if link is chain[-1] and leaves_an_add:
            shift = total.shift.astype(dtype).reshape(-1, *[1] * (rank - axis - 1))
            build.op("Add", last.output[0], build.constant(shift, "bias"))
            build.finish(node.output[0])
        elif link.step:
            last.output[0] = node.output[0]
        else:
            build.nodes.append(last := edited(node))
        scope.replace(node, build.nodes)
    log(scope, f"fold_scales folds {', '.join(steps) or 'a zero bias'} into {layer.name!r}")
    return len(steps) - leaves_an_add


def _channels(layer: Node) -> int | None:
    w = layer.input(1)
    if layer.is_op("MatMul"):
        is_dense = w.is_constant and w.dtype == TensorProto.FLOAT and w.rank == 2 <= layer.output.rank
        return w.size(1) if is_dense and w.size(0) else None
    if w.rank < 3 or not w.size(0) or not (second := w.size(1)):
        return None
    return w.size(0) if layer.is_op("Conv") else second * int(layer.attribute("group", 1))


def _by_channel(layer: Node, weights: Array) -> Array:
    """Return a view with four axes, of which the first and the third together number the output channels."""
    if layer.is_op("Conv"):
        return weights.reshape(1, 1, len(weights), -1)
    groups = layer.attribute("group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _chain(x: Value, channels: int, rank: int, axis: int, passes_crops: bool = True) -> list[Link]:
    """Return the per-channel steps that follow `x`, and the crops between them."""
    chain = []
    while (node := x.sole_user) and not node.is_replaced:
        sliced = node.sliced_axes() if passes_crops and node.input(0) == x else None
        step = affine_step(node, x, channels, rank, axis)
        if not step and (sliced is None or axis in sliced):
            break
        chain.append(Link(node, step))
        x = node.output
    return chain


def _part_that_fits(
    chain: list[Link], total: Affine, fits: Callable[[Affine, Affine], bool]
) -> tuple[list[Link], Affine]:
    """Return the chain up to the last step that `fits` behind those before it, and its effect after `total`."""
    length = 0
    for index, (_, step) in enumerate(chain):
        if step:
            with np.errstate(all="ignore"):
                if not fits(total, step):
                    break
            total, length = total.then(step), index + 1
    return chain[:length], total


def _fitting(by_channel: Array | None, dtype: Any) -> Callable[[Affine, Affine], bool]:
    limits = np.finfo(dtype)
    peaks = None if by_channel is None else np.abs(by_channel).max(axis=(1, 3)).ravel().astype(np.float64)

    def fits(before: Affine, step: Affine) -> bool:
        total = before.then(step)
        if not (np.abs(total.shift) <= limits.max).all():
            return False
        if peaks is None:
            return bool((total.scale == 1).all())  # Computed weights cannot be scaled, but the bias can still shift.
        scaled = peaks * np.abs(total.scale)
        # Subnormal weights have lost digits, which matters when they are the largest of their channel.
        return bool(((scaled <= limits.max) & ((scaled >= np.minimum(limits.tiny, peaks)) | (scaled == 0))).all())

    return fits


def _merge_steps(first: Node) -> None:
    """Merge the steps that no layer has taken in. Channels may be last if a Transpose then puts them first."""
    x = next((value for value in first.inputs if not value.is_constant), None)
    if not x or x.dtype != TensorProto.FLOAT or not 2 < x.rank <= _MOST_AXES:
        return
    for axis in (1, x.rank - 1):
        channels = x.size(axis) or 0
        step = affine_step(first, x, channels, x.rank, axis) if channels else None
        chain = [Link(first, step), *_chain(first.output, channels, x.rank, axis, passes_crops=False)] if step else []
        chain, total = _part_that_fits(chain, Affine(np.ones(channels), np.zeros(channels)), _keeps_digits)
        if len(chain) < 2 or not (np.ptp(total.scale) or np.ptp(total.shift)):
            continue  # With scalars it is part of some activation, which a runtime may know as it is.
        nodes, perm = [link.node for link in chain], channels_first(x.rank) if axis != 1 else []
        if perm:
            after = nodes[-1].output.sole_user
            if not after or not after.is_op("Transpose") or after.attribute("perm") != perm:
                continue
            nodes.append(after)
        log(first.scope, f"fold_scales merges {len(chain)} steps from {first.name!r} into a BatchNormalization")
        build = first.scope.builder(label(first.proto))
        build.scale_and_shift(build.transpose(x, perm), total.scale.astype(np.float32), total.shift.astype(np.float32))
        for node in nodes:
            first.scope.replace(node.proto, build.finish(node.output) if node is nodes[-1] else [])
        return


def _keeps_digits(total: Affine, step: Affine) -> bool:
    after = total.then(step)
    sizes = np.abs(np.concatenate([after.scale, after.shift]))
    is_in_range = (((sizes > 1e-30) & (sizes < 1e30)) | (sizes == 0)).all()
    return bool(is_in_range and (np.abs(total.shift * step.scale) <= _MOST_CANCELLED).all())


@rule(P["Mul", "Div"]("x", P.scalar("number")), dtypes=[TensorProto.FLOAT])
def fold_scalar(op: Ops, node: Node, x: Value, number: Value) -> str | None:
    """MatMul(Transpose(x @ w + b), k) * s  ->  MatMul(Transpose(x @ (w * s) + b * s), k), as in attention."""
    if not (carriers := _scalar_carriers(x)):
        return None
    scale = known(number.scalar, "its factor")
    require(1 / _LARGEST_SCALAR <= abs(scale) <= _LARGEST_SCALAR, "the weights would lose digits in float16")
    scale = scale if node.is_op("Mul") else 1 / scale
    for carrier in carriers:
        stored = {index: value.constant for index, value in enumerate(carrier.inputs) if value.is_constant}
        op.set_constants(carrier, {index: np.float32(scale) * known(own, "a weight") for index, own in stored.items()})
    return x


def _scalar_carriers(x: Value, depth: int = 8) -> list[Node]:
    """Return the nodes whose constants, scaled, scale `x` and nothing else."""
    node = x.producer if depth and x.sole_user else None
    if node and node.is_kind(*RESHAPING, Kind.TRANSPOSE):
        return _scalar_carriers(node.input(0), depth - 1)
    if not node or not node.is_op("MatMul", "Add"):
        return []
    operands = [value for value in node.inputs if not value.is_constant]
    if node.is_op("MatMul") and len(operands) == 1:
        return [node]
    earlier = next(filter(None, (_scalar_carriers(value, depth - 1) for value in operands)), [])
    return earlier if node.is_op("MatMul") else [node, *earlier] if len(operands) == 1 and earlier else []
