"""Comparing one output with its reference.

The default `atol` is `rtol` times the largest value of the element's channel, plus what a change of the inputs by
`rtol` does to that channel, and at most `rtol` times the output's largest value. A mask such as -1e9 does not count for
the other elements. A Sigmoid or Tanh, which runtimes approximate, gets 1e-6 more. Behind an InstanceNormalization,
`rtol` is four times the measured drift of TensorFlow's own means, up to 2e-3.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tf2onnx_ctpad.data.blocks import Block, blocks
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.validate.error_map import ErrorMap
from tf2onnx_ctpad.validate.policies import Allowance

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
    excuse: Allowance | None = None  # What explains an error beyond the tolerance, if the policy weighs evidence.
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

    is_float = expected.dtype.kind == "f"
    relative = tolerance.relative(expected, float16_layers) if is_float else 0.0
    rtol = relative if tolerance.rtol is None else tolerance.rtol
    found = _Errors.of(actual, expected, rtol)
    # Rounding may move a quantized value by a step, but an index or a flag must be exact.
    atol = relative * found.largest + step if is_float else float(step > 0 and expected.dtype.kind != "b")
    # A single value, such as a mean or a score, has no range, so its magnitude is used instead.
    span = found.span or found.largest * is_float
    atol = atol + tolerance.share_of_range * span if tolerance.atol is None else tolerance.atol
    result = Difference(output, trial, True, unit="value" if is_float else "steps", atol=atol, rtol=rtol)
    if not expected.size:
        return replace(result, max_error=0.0, mean_error=0.0, passing_atol=0.0)
    result = replace(result, value_range=found.unmasked_span)
    if found.clashes:  # The error at a NaN is no number.
        problem = f"NaN or Inf differs in {found.clashes} element(s), first at {list(found.first_clash)}"
        return replace(result, passed=False, problem=problem, worst_index=found.first_clash)
    result = replace(
        result,
        passed=found.excess <= atol,
        max_error=found.worst,
        mean_error=found.total / expected.size,
        worst_index=found.worst_index,
        passing_atol=_rounded_up(found.excess),
    )
    if not (result.passed and is_float and noise and tolerance.atol is None and found.excess):
        return result
    step = max(step, _HALF_UNDERFLOW) if float16_layers else step
    channels = _Channels(actual, expected, rtol, found.mask, by_channel)
    share = relative + 2 * tolerance.share_of_range
    if channels.worst_beyond(share, step, None) and (beyond := channels.worst_beyond(share, step, noise())):
        return replace(result, passed=False, is_small_channel=True, worst_index=beyond[0], atol=beyond[1])
    return result


def errors_in(actual: Array, expected: Array) -> tuple[Array, Array, Array]:
    """Return the errors and the reference's values in float64, which are 0 unless both sides are finite, and that."""
    if expected.dtype.kind != "f":
        errors = np.abs(actual.astype(np.int64) - expected.astype(np.int64))
        return np.asarray(errors, np.float64), expected.astype(np.float64), np.ones(expected.shape, bool)
    finite = np.isfinite(actual) & np.isfinite(expected)
    values = np.where(finite, expected, 0).astype(np.float64)
    return np.asarray(np.abs(np.where(finite, actual, 0) - values)), values, np.asarray(finite)


@dataclass
class _Errors:
    """What one pass over an output finds, block by block."""

    worst: float = -1.0
    worst_index: tuple[int, ...] = ()
    total: float = 0.0
    excess: float = 0.0  # The most by which an error passes rtol times its element.
    clashes: int = 0
    first_clash: tuple[int, ...] = ()
    limits: tuple[float, float] = (math.inf, -math.inf)  # of the reference
    usual_limits: tuple[float, float] = (math.inf, -math.inf)  # of those of its values that are not huge
    least_huge: float = math.inf
    has_usual: bool = False

    @staticmethod
    def of(actual: Array, expected: Array, rtol: float) -> _Errors:
        found = _Errors()
        for block in blocks(expected.shape):
            found._add(block, np.asarray(actual[block]), np.asarray(expected[block]), rtol)
        return found

    def _add(self, block: Block, actual: Array, expected: Array, rtol: float) -> None:
        errors, values, finite = errors_in(actual, expected)
        magnitude = np.abs(values)
        if (
            not finite.all()
            and (clashes := ~finite & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))).any()
        ):
            self.first_clash = self.first_clash if self.clashes else _index(clashes, block)
            self.clashes += int(clashes.sum())
        if errors.max() > self.worst:
            self.worst, self.worst_index = float(errors.max()), _index(errors, block)
        self.total += float(errors.sum())
        self.excess = max(self.excess, float((errors - rtol * magnitude).max()))
        huge = magnitude >= _SMALLEST_MASK
        self.limits = _widened(self.limits, values[finite])
        self.usual_limits = _widened(self.usual_limits, values[finite & ~huge])
        self.least_huge = min(self.least_huge, float(magnitude[huge].min(initial=math.inf)))
        self.has_usual |= not huge.all()

    @property
    def largest(self) -> float:
        return max(-self.limits[0], self.limits[1], 0)

    @property
    def span(self) -> float:
        return max(self.limits[1] - self.limits[0], 0)

    @property
    def mask(self) -> float:
        """The magnitude from which a value is a mask's, as `is_masked` has it."""
        usual = max(-self.usual_limits[0], self.usual_limits[1], 0)
        return self.least_huge if self.has_usual and self.least_huge > _MASK_GAP * usual else math.inf

    @property
    def unmasked_span(self) -> float:
        return self.span if math.isinf(self.mask) else max(self.usual_limits[1] - self.usual_limits[0], 0)


def _widened(limits: tuple[float, float], values: Array) -> tuple[float, float]:
    return float(values.min(initial=limits[0])), float(values.max(initial=limits[1]))


@dataclass(frozen=True)
class _Channels:
    """Holds the elements beside a mask to their own size. The layout is not assumed: axis 1 and the last both count."""

    actual: Array
    expected: Array
    rtol: float
    mask: float
    by_channel: bool

    def worst_beyond(self, share: float, step: float, noise: Array | None) -> tuple[tuple[int, ...], float] | None:
        """Return the element that is furthest beyond its channel's atol, and that atol."""
        shape = self.expected.shape
        atols = [share * size + _NOISE_MARGIN * moved + max(step, _UNDERFLOW) for size, moved in self._peaks(noise)]
        worst, found = 0.0, None
        for block in blocks(shape):
            errors, values, _ = errors_in(np.asarray(self.actual[block]), np.asarray(self.expected[block]))
            limits = functools.reduce(np.minimum, (np.broadcast_to(atol, shape)[block] for atol in atols))
            excess = errors - self.rtol * np.abs(values)
            excess = np.where((excess > limits) & (np.abs(values) < self.mask), excess, 0)
            if excess.max() > worst:
                worst = float(excess.max())
                found = _index(excess, block), float(np.broadcast_to(limits, excess.shape).flat[excess.argmax()])
        return found

    def _peaks(self, noise: Array | None) -> list[tuple[Array, Array]]:
        """Return the largest value and the largest noise of all elements, and then of each channel along each axis."""
        shape = self.expected.shape
        axes = [None, *(_axes_held_apart(shape) if self.by_channel else ())]
        kept = [[size if index == axis else 1 for index, size in enumerate(shape)] for axis in axes]
        peaks = [(np.zeros(sizes), np.zeros(sizes)) for sizes in kept]
        for block in blocks(shape):
            magnitude = np.abs(errors_in(np.asarray(self.actual[block]), np.asarray(self.expected[block]))[1])
            masked = magnitude >= self.mask
            parts = [np.where(masked, 0, magnitude)]
            if noise is not None:
                moved = np.asarray(noise[block])
                parts.append(moved if math.isinf(self.mask) else np.where(masked | (moved >= _SMALLEST_MASK), 0, moved))
            for axis, pair in zip(axes, peaks, strict=True):
                others = tuple(index for index in range(len(shape)) if index != axis)
                place = tuple(cut if index == axis else slice(None) for index, cut in enumerate(block))
                for peak, part in zip(pair, parts, strict=False):
                    peak[place] = np.maximum(peak[place], part.max(others, keepdims=True))
        return peaks


def _axes_held_apart(shape: Sequence[int]) -> list[int]:
    axes = {1, len(shape) - 1} if len(shape) > 1 else {0} if shape and shape[0] <= _MOST_NUMBERS else set()
    # Any other is the time axis of a signal, whose quiet samples carry the rounding of its loud ones.
    size = math.prod(shape)
    return [axis for axis in axes if shape[axis] <= _MOST_CHANNELS_OF_A_VECTOR or size >= _MOST_NUMBERS * shape[axis]]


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


def _index(values: Array, block: Block) -> tuple[int, ...]:
    """Return where the largest of a block's `values` lies in the whole array."""
    place = np.unravel_index(np.argmax(values), values.shape)
    return tuple(int(cut.start + index) for cut, index in zip(block, place, strict=True))


def _rounded_up(value: float) -> float:
    """Round up to three digits, so that the tolerance that we print really passes."""
    rounded = float(f"{value:.3g}")
    return rounded if rounded >= value else float(f"{rounded + 10 ** (math.floor(math.log10(value)) - 2):.3g}")
