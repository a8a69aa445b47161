"""Finding the first transposed convolution at which a model leaves its reference."""

from __future__ import annotations

import math

import numpy as np

from tf2onnx_ctpad.checking.comparison import Tolerance
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.runtime.runnable import LayerTrace

_GROWTH = 10  # a layer that only passes on its input's error does not enlarge it this much
_QUANTIZED_NOISE = 0.02  # a few steps of 8 bits: engines round differently


def first_divergent(
    ours: list[LayerTrace], theirs: list[LayerTrace], tolerance: Tolerance, quantized: bool
) -> str | None:
    """The first layer whose output is clearly worse than its input. Layers pair by name, or else by order."""
    by_name = {name: trace for trace in theirs for name in trace.names}
    partners = [by_name.get(trace.names[0]) for trace in ours]
    if any(partner is None for partner in partners) and len(ours) == len(theirs):
        partners = list(theirs)
    for trace, partner in zip(ours, partners, strict=True):
        if partner is None:
            continue
        entering = _distance(trace.data, partner.data)
        leaving = min(_distance(mine, other) for mine in trace.results for other in partner.results)
        noise = _QUANTIZED_NOISE if quantized else tolerance.relative(trace.data, partner.data)
        if leaving > max(noise, _GROWTH * entering):
            return trace.names[0]
    return None


def _distance(ours: Array, theirs: Array) -> float:
    """The largest error as a fraction of the largest value, in whichever layout fits best."""
    best, theirs = math.inf, np.squeeze(theirs).astype(np.float32, copy=False)
    for layout in (ours, np.moveaxis(ours, 1, -1)) if ours.ndim > 2 else (ours,):
        if (candidate := np.squeeze(layout)).shape == theirs.shape:
            with np.errstate(all="ignore"):
                error = float(np.abs(candidate - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1))
            best = min(best, error) if math.isfinite(error) else best
    return best
