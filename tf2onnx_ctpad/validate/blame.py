"""Finding the first op of the reference whose result the model does not have.

Converters rename, fuse and transpose, so values are paired by what they hold and not by their names. An op that was
fused away has no partner either, but then a later one does. So the search goes back from the wrong output, and stops
at every value that the model has.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Trace, TracedValue
from tf2onnx_ctpad.validate.comparison import is_huge, is_masked

_GROWTH = 10  # An op that only passes on its input's error does not enlarge it this much.
_NO_LONGER_ROUNDING = 0.1
_SAMPLES = 256
# These are usually fused into the next op, so they are blamed only if nothing else can be.
_ABSORBED = ("identity", "pad", "spacetobatchnd", "expanddims", "reshape", "transpose", "quantize", "quantizelinear")


@dataclass(frozen=True)
class OpError:
    name: str
    op_type: str
    error: float  # The largest error, as a share of the op's largest value.


@dataclass(frozen=True)
class Blame:
    culprit: OpError | None  # None if the error only grows gradually.
    growth: tuple[OpError, ...]  # Each op that has a counterpart in the model, in execution order.


def find_blame(ours: Trace, theirs: Trace, output: str, noise: float, by_channel: bool = False) -> Blame:
    """Find the first op to diverge by more than the rounding `noise`. `by_channel` scales errors by their channel."""
    partners = _Partners(ours.values, by_channel)
    found = {item.tensor: partners.nearest(item.value) for item in theirs.values}
    levels: dict[str, float] = defaultdict(float)  # The error accumulated so far.
    missing = {}
    for item in theirs.values:
        entering = max((levels[name] for name in item.reads), default=0.0)
        distance = found[item.tensor][1]
        is_there = distance <= max(noise, min(_GROWTH * entering, _NO_LONGER_ROUNDING))
        levels[item.tensor] = distance if is_there else entering
        if not is_there:
            missing[item.tensor] = item

    suspects = set()
    pending = [theirs.outputs.get(output, "")]
    while pending:
        if (tensor := pending.pop()) in missing and tensor not in suspects:
            suspects.add(tensor)
            pending += missing[tensor].reads
    ordered = [item for item in theirs.values if item.tensor in suspects]
    kept_names = {item.op_name for item in ours.values}
    plausible = [item for item in ordered if _is_plausible(item, kept_names)]
    culprit = next(iter(plausible or ordered), None)
    if culprit:
        for item in ordered:
            is_bias = (
                item.op_type.lower().removeprefix("bias") in ("add", "addv2")
                and len(set(item.reads) & found.keys()) == 1
            )
            if culprit.tensor in item.reads and is_bias and partners.has_shifted(culprit.value, noise):
                culprit = item  # The two were fused, and only the bias is wrong.
                break

    closest: dict[str | None, TracedValue] = {}  # A fused op is near another op's partner, but not the nearest.
    for item in sorted(theirs.values, key=lambda item: found[item.tensor][1]):
        closest.setdefault(found[item.tensor][0], item)
    shown = {item.tensor for partner, item in closest.items() if partner} | ({culprit.tensor} if culprit else set())

    def described(item: TracedValue) -> OpError:
        return OpError(item.op_name, item.op_type, min(found[item.tensor][1], 1e9))

    growth = tuple(described(item) for item in theirs.values if item.tensor in shown)
    return Blame(described(culprit) if culprit else None, growth)


def _is_plausible(item: TracedValue, kept_names: set[str]) -> bool:
    if item.value is None:
        return False
    return item.op_name in kept_names or item.op_type.lower().replace("_", "") not in _ABSORBED


class _Partners:
    def __init__(self, values: list[TracedValue], by_channel: bool) -> None:
        self._by_channel = by_channel
        self._by_size = defaultdict(list)
        for item in values:
            if item.value is not None and item.value.dtype.kind in "fiub":
                self._by_size[item.value.size].append((item.tensor, item.value))
        self._sampled: dict[tuple[int, ...], tuple[list[tuple[str, Array]], Array]] = {}

    def nearest(self, value: Array | None) -> tuple[str | None, float]:
        """Return the model's tensor that is closest to `value` in any layout, and how far off it is."""
        if value is None or value.dtype.kind not in "fiub" or not self._by_size[value.size]:
            return None, math.inf
        if not value.size:
            return self._by_size[0][0][0], 0.0
        target = np.atleast_1d(np.squeeze(value))
        if target.shape not in self._sampled:
            views = [(name, view) for name, item in self._by_size[value.size] for view in _layouts(item, target.shape)]
            self._sampled[target.shape] = views, np.stack([_sample(view) for _, view in views])
        views, samples = self._sampled[target.shape]
        likeliest = np.argsort(np.abs(samples - _sample(target)).mean(axis=1), kind="stable")[:3]
        return min(
            ((views[index][0], _distance(views[index][1], target, self._by_channel)) for index in likeliest),
            key=lambda p: p[1],
        )

    def has_shifted(self, value: Array | None, noise: float) -> bool:
        """Return whether the model has `value` plus a constant for each index of its last axis."""
        if value is None or value.dtype.kind != "f" or np.squeeze(value).ndim < 2:
            return False
        target = np.squeeze(value)
        axes = tuple(range(target.ndim - 1))
        limit = 2 * noise * np.abs(target).max()
        return any(np.ptp(view - target, axes).max() <= limit for _, view in self._sampled.get(target.shape, ([],))[0])


def _layouts(value: Array, shape: tuple[int, ...]) -> list[Array]:
    squeezed = np.atleast_1d(np.squeeze(value))
    orders = itertools.permutations(range(squeezed.ndim)) if squeezed.ndim == len(shape) <= 5 else ()
    views = [squeezed.transpose(order) for order in orders if tuple(squeezed.shape[axis] for axis in order) == shape]
    return views if squeezed.shape == shape and views else [*views, value.reshape(shape)]


def _sample(value: Array) -> Array:
    positions = np.random.default_rng(0).integers(value.size, size=_SAMPLES)
    return np.nan_to_num(
        value[np.unravel_index(positions, value.shape)].astype(np.float32), nan=1e30, posinf=1e30, neginf=-1e30
    ).astype(np.float64)


def _distance(ours: Array, theirs: Array, by_channel: bool) -> float:
    ours, theirs = ours.astype(np.float32, copy=False), theirs.astype(np.float32, copy=False)
    finite = np.isfinite(theirs)
    if (np.isfinite(ours) != finite).any():
        return math.inf
    finite = finite & ~(is_masked(theirs) & is_huge(ours))  # A mask's value would make every other error look small.
    with np.errstate(all="ignore"):
        axes = tuple(range(theirs.ndim - 1)) if by_channel and theirs.ndim > 1 else None
        error = np.abs(ours - theirs).max(axes, initial=0, where=finite)
        largest = np.abs(theirs).max(axes, initial=0, where=finite)
        return float((error / np.where(largest, largest, 1)).max())
