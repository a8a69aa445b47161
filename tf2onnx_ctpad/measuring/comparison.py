"""Comparing one output with its reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring.error_map import ErrorMap, error_map
from tf2onnx_ctpad.measuring.policies import Excuse

# This maps bytes per element to the default rtol, which times the reference's largest value is the default atol. A
# fixed atol would pass any model whose outputs are small, and fail a right one whose outputs are large.
_RELATIVE = {2: 2e-3, 4: 5e-5, 8: 1e-10}
_NOISE_MARGIN = 4
_UNDERFLOW = 1e-30  # Engines differ in how they flush a value this small to zero.
_HALF_UNDERFLOW = 2e-7
_SMALLEST_MASK = 5e3
_MASK_GAP = 100  # A mask's values are at least this many times larger than all others.
_MOST_CHANNELS_OF_A_VECTOR = 64
_MOST_NUMBERS = 16  # A vector up to this long holds separate quantities, and not a signal.


@dataclass(frozen=True)
class Tolerance:
    atol: float | None = None
    rtol: float | None = None
    tf32: bool = False  # TF32 keeps as many digits as float16.
    share_of_range: float = 0  # An extra allowance, for when only a clear difference is of interest.
    least_relative: float = 0  # The relative error that the reference itself is known to have.

    def __post_init__(self) -> None:
        if any(value is not None and not 0 <= value < math.inf for value in (self.atol, self.rtol)):
            raise CtpadError("--atol and --rtol must be finite and not negative")

    def relative(self, array: Array, float16_layers: int = 0) -> float:
        """Return the rtol for the computation's precision. Rounding grows with the root of the number of layers."""
        if float16_layers:
            return _RELATIVE[2] * min(max(math.sqrt(float16_layers), 1), 5)
        size = min(array.dtype.itemsize, 8) if array.dtype.kind == "f" else 4
        return max(_RELATIVE[2 if self.tf32 else size], self.least_relative)


@dataclass(frozen=True)
class Difference:
    output: str
    trial: int
    passed: bool
    problem: str | None = None  # A mismatch that no tolerance covers: shape, type or NaN.
    max_error: float | None = None
    mean_error: float | None = None
    worst_index: tuple[int, ...] | None = None
    unit: str = "value"  # It is "steps" for integers.
    atol: float | None = None
    rtol: float | None = None
    passing_atol: float | None = None  # The least atol that passes with this rtol.
    value_range: float | None = None  # The reference's largest value minus its smallest.
    is_small_channel: bool = False  # It fails only on the scale of one channel, or of the unmasked elements.
    ties: int = 0  # Elements that differ only because an argmax or a rounding was at a tie.
    is_random: bool = False  # If so, it was compared by its shape, mean and spread.
    excuse: Excuse | None = None  # What explains an error beyond the tolerance, if the policy weighs evidence.
    picture: ErrorMap | None = field(default=None, repr=False, compare=False)
    file: str | None = None  # The name of the user's sample, if the trial is one.


def mismatch(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    is_text = {actual.dtype.kind, expected.dtype.kind} <= set("OSU")
    return None if is_text or actual.dtype == expected.dtype else f"dtype {actual.dtype}, expected {expected.dtype}"


def compare(
    output: str,
    trial: int,
    actual: Array,
    expected: Array,
    tolerance: Tolerance,
    step: float = 0,
    float16_layers: int = 0,
    noise: Callable[[], Array] | None = None,
    by_channel: bool = True,
) -> Difference:
    """Compare two arrays. An element passes if |actual - expected| <= atol + rtol * |expected|.

    `step` is the output's resolution. With `noise`, which gives how far rounding moves each element, the elements
    beside a mask are held to their own size, and with `by_channel` so is each channel.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if problem := mismatch(actual, expected):
        return Difference(output, trial, False, problem)
    if expected.dtype.kind not in "fiub":
        same = bool((actual.astype(str) == expected.astype(str)).all())
        return Difference(output, trial, same, None if same else "its values differ")

    finite = np.isfinite(actual) & np.isfinite(expected)
    clashes = ~finite & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    if clashes.any():
        problem = f"NaN or Inf differs in {clashes.sum()} element(s), first at {list(_index(clashes))}"
    values = np.where(finite, expected, 0).astype(np.float64)
    magnitude = np.abs(values)
    masked = is_masked(values)
    value_range = float(np.ptp(values[finite & ~masked])) if finite.any() else 0.0
    is_float = expected.dtype.kind == "f"
    if is_float:
        errors = np.abs(np.where(finite, actual, 0) - values)
        rtol = relative = tolerance.relative(expected, float16_layers)
        atol = relative * float(magnitude.max(initial=0)) + step
    else:
        # Rounding may move a quantized value by a step, but an index or a flag must be exact.
        errors = np.abs(actual.astype(np.int64) - expected.astype(np.int64)).astype(np.float64)
        rtol = relative = 0.0
        atol = float(step > 0 and expected.dtype.kind != "b")
    share = tolerance.share_of_range
    # A single value, such as a mean or a score, has no range, so its magnitude is used instead.
    span = float(np.ptp(values[finite]) or magnitude.max() * is_float) if finite.any() else 0.0
    atol = atol + share * span if tolerance.atol is None else tolerance.atol
    rtol = rtol if tolerance.rtol is None else tolerance.rtol
    unit = "value" if is_float else "steps"
    if not errors.size:
        return Difference(output, trial, True, None, 0.0, 0.0, None, unit, atol, rtol, 0.0)

    excess = errors - rtol * magnitude
    needed = max(float(excess.max()), 0.0)
    worst = _index(errors)
    passed = problem is None and needed <= atol
    is_small_channel = False
    if passed and is_float and noise and tolerance.atol is None:
        step = max(step, _HALF_UNDERFLOW) if float16_layers else step
        sizes = np.where(masked, 0, magnitude)
        limits = np.where(
            masked, np.inf, _channel_limits(sizes, relative + 2 * share, step, np.zeros(sizes.shape), by_channel)
        )
        if (excess > limits).any():
            moved = beside_mask(noise(), masked)
            limits = np.where(masked, np.inf, _channel_limits(sizes, relative + 2 * share, step, moved, by_channel))
        if (excess > limits).any():
            passed = False
            is_small_channel = True
            worst = _index(np.where(excess > limits, excess, 0))
            atol = float(np.broadcast_to(limits, errors.shape)[worst])
    return Difference(
        output,
        trial,
        passed=passed,
        problem=problem,
        max_error=None if problem else float(errors.max()),  # The error at a NaN is no number.
        mean_error=None if problem else float(errors.mean()),
        worst_index=_index(clashes) if problem else worst,
        unit=unit,
        atol=atol,
        rtol=rtol,
        passing_atol=None if problem else _rounded_up(needed),
        value_range=value_range,
        is_small_channel=is_small_channel,
        picture=error_map(errors, np.where(finite, actual, 0), values),
    )


def is_huge(values: Array) -> Array:
    if values.dtype.kind not in "fiu":
        return np.zeros(values.shape, bool)
    return np.asarray(np.isfinite(values) & (np.abs(values) >= _SMALLEST_MASK))


def is_masked(values: Array) -> Array:
    """Return the elements that hold a mask's value, such as -1e9: they are huge, and far from all the others."""
    huge = is_huge(values)
    if not huge.any():
        return huge
    magnitude = np.abs(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0))
    is_apart = not huge.all() and magnitude[huge].min() > _MASK_GAP * magnitude[~huge].max()
    return np.asarray(huge & is_apart)


def beside_mask(moved: Array, masked: Array) -> Array:
    """Return `moved` without the elements that are masked, before or after perturbing. They say nothing of the rest."""
    return np.where(masked | (moved >= _SMALLEST_MASK), 0, moved) if masked.any() else moved


def _channel_limits(magnitude: Array, relative: float, step: float, noise: Array, by_channel: bool) -> Array:
    """Return an atol for each element. The layout is unknown, so both axis 1 and the last count as channels."""
    limits = np.array(relative * magnitude.max() + _NOISE_MARGIN * noise.max() + max(step, _UNDERFLOW))
    if not by_channel:
        return limits
    axes = {1, magnitude.ndim - 1} if magnitude.ndim > 1 else set()
    if magnitude.ndim == 1 and magnitude.size <= _MOST_NUMBERS:
        axes = {0}
    for axis in axes:
        if (
            magnitude.shape[axis] > _MOST_CHANNELS_OF_A_VECTOR
            and magnitude.size < _MOST_NUMBERS * magnitude.shape[axis]
        ):
            continue  # It is the time axis of a signal, whose quiet samples carry the rounding of its loud ones.
        others = tuple(other for other in range(magnitude.ndim) if other != axis)
        own = relative * magnitude.max(others, keepdims=True) + _NOISE_MARGIN * noise.max(others, keepdims=True)
        limits = np.minimum(limits, own + max(step, _UNDERFLOW))
    return limits


def _index(values: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(np.argmax(values), values.shape))


def _rounded_up(value: float) -> float:
    """Round up to three digits, so that the tolerance that we print really passes."""
    rounded = float(f"{value:.3g}")
    return rounded if rounded >= value else float(f"{rounded + 10 ** (math.floor(math.log10(value)) - 2):.3g}")


def is_constant(runs: Sequence[Array], is_saturating: bool = False) -> bool:
    """Return whether one number for each channel would pass for all these runs of an output."""
    runs = [run for run in runs if run.size and run.dtype.kind in "fiub" and np.isfinite(run).any()]
    if len({run.ndim for run in runs}) != 1:
        return False
    rank = runs[0].ndim
    for channel_axes in dict.fromkeys([(), (rank - 1,), (1,)] if rank > 1 else [()]):
        others = tuple(axis for axis in range(rank) if axis not in channel_axes)
        lows, highs = ([limit.reduce(run, others).astype(np.float64) for run in runs] for limit in (np.fmin, np.fmax))
        if len({low.shape for low in lows}) > 1 or sum(run.size // lows[0].size for run in runs) < 2:
            continue
        low, high = np.min(lows, 0), np.max(highs, 0)
        scale = 1 if is_saturating else np.maximum(np.abs(low), np.abs(high))
        rounding = _RELATIVE[4] * scale if runs[0].dtype.kind == "f" else 0
        if np.isfinite([low, high]).all() and (high - low <= rounding).all():
            return True
    return False


def is_nearly_constant(values: Array) -> bool:
    """Return whether almost every element equals its channel's median, as in an empty mask."""
    if values.size < 2 or values.dtype.kind not in "fiub":
        return False
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    margin = 1e-3 * max(1.0, float(np.abs(values).max()))
    columns = [values.reshape(-1, 1)]
    if values.ndim > 2:
        columns += [np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis]) for axis in (1, -1)]
    candidates = [columns[0], *(column for column in columns[1:] if len(column) >= 16 * column.shape[1])]
    return any((np.abs(column - np.median(column, axis=0)) <= margin).mean() > 0.99 for column in candidates)
