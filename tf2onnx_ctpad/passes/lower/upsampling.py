"""Merging nearest upsampling and the convolution behind it into one transposed convolution.

    Conv(Resize(x, s), w)                ->  ConvTranspose(x, w', strides=s)
    Conv(Concat(Resize(x, s), skip), w)  ->  ConvTranspose(x, w', strides=s) + Conv(skip, the rest of w)

Each input reaches k + s - 1 outputs along an axis, so w' has that many taps. Each is a sum of up to s taps of w.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.operands import repetitions
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, known, require, rule
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.job import Lowering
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


@rule(P.Conv("x", P.constant("w")))
def merge_upsampling(op: Ops, node: Node, x: Value, w: Value, job: Lowering) -> str | None:
    joined = x.producer if x.sole_user else None
    is_joined = joined and joined.is_op("Concat") and w.rank and joined.attribute("axis") % w.rank == 1
    values = joined.inputs if joined and is_joined else [x]
    sources = [_upsampled(value, w.rank) for value in values]
    if not any(sources):
        return None
    weights = known(w.constant, "its filter")
    kernel, channels = weights.shape[2:], [value.size(1) or 0 for value in values]
    steps = {*node.attribute("strides", ()), *node.attribute("dilations", ()), node.attribute("group", 1)}
    require(steps == {1} and len(kernel) <= 3 and weights.dtype == np.float32, "it is no plain float32 convolution")
    pads = zip(_pads(node, kernel), kernel * 2, strict=True)
    require(all(0 <= pad < size for pad, size in pads), "its pads are as wide as its kernel")
    require(len(values) == 1 or (all(channels) and sum(channels) == weights.shape[1]), "its channels are not known")
    shares = np.split(weights, np.cumsum(channels[:-1], dtype=int), axis=1)
    parts = [
        Part(source[0], share, source[1]) if source else Part(value, share, None)
        for value, share, source in zip(values, shares, sources, strict=True)
    ]
    require(_gains(parts, job.has(Feature.GPU_ONLY)), "the merged form would be no faster")
    return _merged(op, node, parts)


def _pads(node: Node, kernel: tuple[int, ...]) -> list[int]:
    auto_pad = node.attribute("auto_pad", b"")
    if not auto_pad.startswith(b"SAME"):
        return list(node.attribute("pads", [0] * 2 * len(kernel)))
    less, more = [(size - 1) // 2 for size in kernel], [size // 2 for size in kernel]
    return less + more if auto_pad == b"SAME_UPPER" else more + less


def _upsampled(value: Value, rank: int) -> tuple[str, list[int]] | None:
    resize = value.producer if value.sole_user else None
    factors = resize and repetitions(resize.scope, resize.proto)
    if not resize or not factors or len(factors) != rank or factors[:2] != [1, 1] or max(factors) == 1:
        return None
    return resize.input(0), factors[2:]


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


def _merged(build: Builder, node: Node, parts: list[Part]) -> str:
    skips = [part for part in parts if not part.factors]
    bias = [name for name in node.inputs[2:] if name]
    terms: list[str] = []
    for part in parts:
        if part.factors:  # A forward convolution is the better carrier of the bias, since runtimes can fuse that.
            terms.append(_transposed(build, node, part, [] if skips or terms else bias))
    if skips:
        values = [part.value for part in skips]
        data = values[0] if len(values) == 1 else build.op("Concat", *values, axis=1)
        weights = build.constant(np.concatenate([part.weights for part in skips], axis=1), "weights")
        terms.insert(0, build.like(node.proto, [data, weights, *bias]))
    return functools.reduce(lambda total, term: build.op("Add", total, term), terms)


def _transposed(build: Builder, node: Node, part: Part, bias: Sequence[str]) -> str:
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
