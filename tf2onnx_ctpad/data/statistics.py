"""The statistics of a whole file, gathered block by block. NaN and Inf are left out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tf2onnx_ctpad.data.media import Range
from tf2onnx_ctpad.ir.nodes import Array

Blocks = Callable[[], Iterator[Array]]  # Each call goes through all of the float32 values again.
_BINS = 1 << 16
_SIGN = np.uint32(1 << 31)


def _finite(blocks: Blocks) -> Iterator[Array]:
    return (values for block in blocks() if (values := block[np.isfinite(block)]).size)


def value_range(blocks: Blocks) -> Range:
    limits = np.array([(values.min(), values.max()) for values in _finite(blocks)] or [(0, 0)])
    return float(limits.min()), float(limits.max())


def mean_and_deviation(blocks: Blocks) -> tuple[float, float]:
    parts = [(values.size, values.mean(dtype=np.float64), values.var(dtype=np.float64)) for values in _finite(blocks)]
    counts, means, variances = np.array(parts or [(1, 0, 0)]).T
    mean = float(np.average(means, weights=counts))
    return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))


def percentiles(blocks: Blocks, levels: Sequence[float]) -> list[float]:
    """Return what `np.percentile` gives, by a radix selection: one pass counts the upper 16 bits, and one the lower."""
    upper = np.zeros(_BINS, np.int64)
    for values in _finite(blocks):
        upper += np.bincount(_sortable(values) >> 16, minlength=_BINS)
    ends = upper.cumsum()
    if not ends[-1]:
        return [0.0] * len(levels)
    positions = [level / 100 * (ends[-1] - 1) for level in levels]
    bins = {rank: int(ends.searchsorted(rank, "right")) for at in positions for rank in (math.floor(at), math.ceil(at))}
    lower = {number: np.zeros(_BINS, np.int64) for number in bins.values()}
    for keys in map(_sortable, _finite(blocks)):
        for number, counts in lower.items():
            counts += np.bincount(keys[keys >> 16 == number] & (_BINS - 1), minlength=_BINS)

    def value_at(rank: int) -> float:
        number = bins[rank]
        key = np.uint32(
            number << 16 | int(lower[number].cumsum().searchsorted(rank - ends[number] + upper[number], "right"))
        )
        return float((key ^ _SIGN if key >= _SIGN else ~key).view(np.float32))

    return [value_at(math.floor(at)) * (1 - at % 1) + value_at(math.ceil(at)) * (at % 1) for at in positions]


def _sortable(values: Array) -> Array:
    """Return integers that are in the order of these floats."""
    bits = values.view(np.uint32)
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)
