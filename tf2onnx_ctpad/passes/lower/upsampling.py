"""Merging nearest upsampling and the convolution behind it into one transposed convolution.

    Conv(Resize(x, s), w)                ->  ConvTranspose(x, w', strides=s)
    Conv(Concat(Resize(x, s), skip), w)  ->  ConvTranspose(x, w', strides=s) + Conv(skip, the rest of w)

Each input reaches k + s - 1 outputs along an axis, so w' has that many taps. Each is a sum of up to s taps of w.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, attribute, is_op
from tf2onnx_ctpad.ir.operands import repetitions
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.targets import Feature

# The CPU provider's ConvTranspose scatters its products in a second step. By the number of spatial axes, this is what
# that costs for each tap, in multiplications, as measured on x86-64. In 3D its forward Conv is the slower one anyway.
_SCATTER_COST = {1: 16, 2: 72, 3: 0}
_MOST_GROWTH = 4  # The merged weights grow with the factors, and must be stored and read in each run.
_CHANNEL_BLOCK = 8  # Its forward Conv computes at least this many output channels.


class Part(NamedTuple):
    """One of the tensors that a convolution reads side by side, with its share of the weights."""

    value: str
    weights: Array
    factors: list[int] | None  # If given, `value` is what was upsampled by these.


def merge_upsampling(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if is_op(node, "Conv") and _is_plain(scope, node):
            parts = _parts(scope, node)
            if any(part.factors for part in parts) and _gains(parts, job.options.has(Feature.GPU_ONLY)):
                scope.replace(node, _merged(scope, node, parts))


def _is_plain(scope: Scope, node: NodeProto) -> bool:
    kernel = (scope.shape(node.input[1]) or ())[2:]
    steps = {*attribute(node, "strides", ()), *attribute(node, "dilations", ()), attribute(node, "group", 1)}
    if steps != {1} or not 1 <= len(kernel) <= 3 or scope.dtype(node.input[1]) != TensorProto.FLOAT:
        return False
    return all(kernel) and all(
        0 <= pad < (size or 0) for pad, size in zip(_pads(node, kernel), kernel * 2, strict=False)
    )


def _pads(node: NodeProto, kernel: tuple[int | None, ...]) -> list[int]:
    auto_pad = attribute(node, "auto_pad", b"")
    if not auto_pad.startswith(b"SAME"):
        return list(attribute(node, "pads", [0] * 2 * len(kernel)))
    less, more = [((size or 1) - 1) // 2 for size in kernel], [(size or 1) // 2 for size in kernel]
    return less + more if auto_pad == b"SAME_UPPER" else more + less


def _parts(scope: Scope, node: NodeProto) -> list[Part]:
    """Return what `node` reads, or nothing if none of it is upsampled or the weights cannot be shared out."""
    values = [node.input[0]]
    concat = scope.producer(values[0]) if scope.sole_consumer(values[0]) else None
    rank = len(scope.shape(node.input[1]) or ())
    if concat is not None and is_op(concat, "Concat") and attribute(concat, "axis") % rank == 1:
        values = list(concat.input)
    sources = [_upsampled(scope, value, rank) for value in values]
    channels = [(scope.shape(value) or (None, None))[1] or 0 for value in values]
    weights = scope.constant(node.input[1]) if any(sources) else None
    if weights is None or (len(values) > 1 and (0 in channels or sum(channels) != weights.shape[1])):
        return []
    shares = np.split(weights, np.cumsum(channels[:-1], dtype=int), axis=1)
    return [
        Part(source[0], share, source[1]) if source else Part(value, share, None)
        for value, share, source in zip(values, shares, sources, strict=True)
    ]


def _upsampled(scope: Scope, value: str, rank: int) -> tuple[str, list[int]] | None:
    resize = scope.producer(value) if scope.sole_consumer(value) else None
    factors = repetitions(scope, resize) if resize is not None else None
    if resize is None or not factors or len(factors) != rank or factors[:2] != [1, 1] or max(factors) == 1:
        return None
    return resize.input[0], factors[2:]


def _gains(parts: list[Part], is_gpu_only: bool) -> bool:
    """Return whether the merged form multiplies less, moves fewer bytes, and does not slow the CPU provider down."""
    outputs, _, *kernel = parts[0].weights.shape
    upsampled = [(part.weights.shape[1], part.factors) for part in parts if part.factors]
    skips = [part.weights.shape[1] for part in parts if not part.factors]
    for channels, factors in upsampled:
        taps = math.prod(size + factor - 1 for size, factor in zip(kernel, factors, strict=True))
        if taps > _MOST_GROWTH * math.prod(kernel):
            return False
        spared = channels * max(outputs, _CHANNEL_BLOCK) * (math.prod(kernel) * math.prod(factors) - taps)
        if spared <= (0 if is_gpu_only else _SCATTER_COST[len(kernel)] * taps * outputs):
            return False
    # A tensor that is no longer made was written once and read once. Each further term is written, read and added.
    widened = sum(channels for channels, _ in upsampled)
    concatenated = 0 if len(parts) == 1 else widened + (skips[0] if len(skips) == 1 else 0)
    further_terms = len(upsampled) + bool(skips) - 1
    return len(kernel) == 3 or 2 * (widened + concatenated) > 4 * outputs * further_terms


def _merged(scope: Scope, node: NodeProto, parts: list[Part]) -> list[NodeProto]:
    build = scope.builder(scope.name_of(node))
    skips = [part for part in parts if not part.factors]
    bias = [name for name in node.input[2:] if name]
    terms: list[str] = []
    for part in parts:
        if part.factors:  # A forward convolution is the better carrier of the bias, since runtimes can fuse that.
            terms.append(_transposed(build, node, part, [] if skips or terms else bias))
    if skips:
        values = [part.value for part in skips]
        data = values[0] if len(values) == 1 else build.op("Concat", *values, axis=1)
        weights = build.constant(np.concatenate([part.weights for part in skips], axis=1), "weights")
        terms.insert(0, build.like(node, [data, weights, *bias]))
    functools.reduce(lambda total, term: build.op("Add", total, term), terms)
    return build.finish(node.output[0])


def _transposed(build: Builder, node: NodeProto, part: Part, bias: list[str]) -> str:
    assert part.factors is not None
    kernel = part.weights.shape[2:]
    weights = np.flip(part.weights.astype(np.float64), tuple(range(2, part.weights.ndim))).swapaxes(0, 1)
    for axis, factor in enumerate(part.factors, 2):
        widths = [(0, 0)] * weights.ndim
        widths[axis] = (factor - 1, factor - 1)
        weights = np.lib.stride_tricks.sliding_window_view(np.pad(weights, widths), factor, axis).sum(-1)
    return build.op(
        "ConvTranspose",
        part.value,
        build.constant(weights.astype(np.float32), "weights"),
        *bias,
        role="upsampled",
        kernel_shape=weights.shape[2:],
        strides=part.factors,
        pads=[size - 1 - pad for size, pad in zip(kernel * 2, _pads(node, kernel), strict=True)],
    )
