"""Whether an output varies enough to tell a right model from a wrong one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import OutputTraits
from tf2onnx_ctpad.validate.tracing import subsampled

_ROUNDING = 5e-5
_MOST_SAMPLED = 1 << 16


def _layouts(values: Array, traits: OutputTraits) -> list[tuple[int, ...]]:
    """Return the axes of one channel, for each way to read the output."""
    channels = channel_axes(values.shape, traits.ending.axis, traits.ending.channels)[:1]
    return [tuple(other for other in range(values.ndim) if other != axis) for axis in (None, *channels)]


def is_constant(runs: Sequence[Array], traits: OutputTraits, atol: float = 0) -> bool:
    """Return whether one number for each channel would pass for all these runs of an output."""
    runs = [run for run in runs if run.size and run.dtype.kind in "fiub"]
    if len({run.ndim for run in runs}) != 1:
        return False
    for others in _layouts(runs[0], traits):
        lows, highs = ([limit.reduce(run, others).astype(np.float64) for run in runs] for limit in (np.fmin, np.fmax))
        if len({low.shape for low in lows}) > 1 or sum(run.size // lows[0].size for run in runs) < 2:
            continue
        low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
        scale = 1 if traits.is_saturating else np.maximum(np.abs(low), np.abs(high))
        rounding = np.maximum(_ROUNDING * scale, 2 * atol) if runs[0].dtype.kind == "f" else 0
        if np.isfinite([low, high]).all() and (high - low <= rounding).all():
            return True
    return False


def is_nearly_constant(values: Array, traits: OutputTraits) -> bool:
    """Return whether almost every element equals its channel's median, as in an empty mask."""
    if values.size < 2 or values.dtype.kind not in "fiub":
        return False
    layouts = _layouts(values, traits)
    values = np.nan_to_num(subsampled(values, _MOST_SAMPLED).astype(np.float32), posinf=0, neginf=0)
    margin = 1e-3 * max(1.0, float(np.abs(values).max()))
    medians = [np.median(values, others, keepdims=True) for others in layouts]
    usable = [median for median in medians if median.size == 1 or values.size >= 16 * median.size**2]
    return any((np.abs(values - median) <= margin).mean() > 0.99 for median in usable)
