"""Which axis of a tensor holds its channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.runtime.runnable import InputSpec
from tf2onnx_ctpad.shapes.traits import Kind

MOST_CHANNELS = 32  # Where nothing shows the layout, an axis up to this long may always be the channels.
_NAMES_OF_CHANNELS = ("c", "channel", "channels", "num_channels")
_LAYERS = (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION, Kind.NORMALISATION)
_KEEPING_CHANNELS = (Kind.ELEMENTWISE, Kind.QUANTIZER, Kind.POOLING, Kind.RESIZE, Kind.PAD, Kind.TRANSPOSE)


def channel_axes(shape: Sequence[int | None], axis: int | None = None, count: int | None = None) -> list[int]:
    """Return the axes that may be the channels, the likeliest first. The ops may have shown their `axis` or `count`."""
    if axis is not None and -len(shape) <= axis < len(shape):
        return [axis % len(shape)]
    sizes = {axis: shape[axis] or math.inf for axis in (len(shape) - 1, 1)} if len(shape) > 1 else {}
    ordered = sorted(sizes, key=sizes.__getitem__)
    matching = [axis for axis in ordered if sizes[axis] == count]
    if matching or count == 1:  # A single channel may have been squeezed away.
        return matching
    if len(shape) > 3 and sizes[ordered[0]] == 1:  # No image is one pixel high.
        return ordered[:1]
    return [axis for axis in ordered if sizes[axis] <= MOST_CHANNELS or sizes[axis] == sizes[ordered[0]]]


def input_channels(scope: Scope, name: str) -> tuple[int | None, int | None]:
    """Return the axis that the first layer takes for an input's channels, and how many it needs."""
    rank = len(scope.shape(name) or ())
    pending, seen = [(name, list(range(rank)), True)], {name}
    while pending:
        value, axes, keeps_count = pending.pop(0)
        for node in scope.consumers(value):
            if is_kind(node, *_LAYERS) and node.input[0] == value and rank > 2:
                weights = scope.shape(node.input[1]) or (None, None)
                count = weights[1] and weights[1] * attribute(node, "group", 1) if is_op(node, "Conv") else weights[0]
                return axes[1], count if keeps_count else None
            result = node.output[0]
            if is_kind(node, *_KEEPING_CHANNELS) and result not in seen and len(scope.shape(result) or ()) == rank:
                perm = attribute(node, "perm", range(rank)[::-1]) if is_op(node, "Transpose") else range(rank)
                seen.add(result)
                pending.append((result, [axes[axis] for axis in perm], keeps_count and not is_op(node, "Pad")))
    return None, None


def with_channels(scope: Scope, item: InputSpec) -> InputSpec:
    """Some exporters leave every axis dynamic, although the first layer takes only one number of channels."""
    axis, count = input_channels(scope, item.name)
    named = [index for index, symbol in enumerate(item.symbols) if symbol.lower() in _NAMES_OF_CHANNELS]
    shape = item.shape and tuple(size or (count if index == axis else size) for index, size in enumerate(item.shape))
    return replace(item, shape=shape, channel_axis=next(iter(named), None) if axis is None else axis)
