"""Comparing one output with its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from tf2onnx_ctpad.checking.error_map import ErrorMap, error_map
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import Array

# By bytes per element. It is the default rtol, and the default atol as a fraction of the reference's largest value:
# a fixed atol would pass any model whose outputs are small, and fail a right one whose outputs are large.
_RELATIVE = {2: 2e-3, 4: 5e-5, 8: 1e-10}


@dataclass(frozen=True)
class Tolerance:
    atol: float | None = None
    rtol: float | None = None
    tf32: bool = False  # it keeps as many digits as float16

    def __post_init__(self) -> None:
        if any(value is not None and not 0 <= value < math.inf for value in (self.atol, self.rtol)):
            raise CtpadError("--atol and --rtol must be finite and not negative")

    def relative(self, *arrays: Array) -> float:
        return _RELATIVE[2 if self.tf32 else min(8, *(a.dtype.itemsize for a in arrays if a.dtype.kind == "f"), 8)]


@dataclass(frozen=True)
class Difference:
    output: str
    trial: int
    passed: bool
    problem: str | None = None  # a mismatch that no tolerance mends: shape, type or NaN
    max_error: float | None = None
    mean_error: float | None = None
    worst_index: tuple[int, ...] | None = None
    unit: str = "value"  # or "steps", for integers
    atol: float | None = None
    rtol: float | None = None
    passing_atol: float | None = None  # the least atol that passes beside this rtol
    picture: ErrorMap | None = field(default=None, repr=False, compare=False)


def compare(
    output: str, trial: int, actual: Array, expected: Array, tolerance: Tolerance, step: float = 0
) -> Difference:
    """An element passes if |actual - expected| <= atol + rtol * |expected|. `step` is the output's resolution."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return Difference(output, trial, False, f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if (actual.dtype.kind == "f") != (expected.dtype.kind == "f"):
        return Difference(output, trial, False, f"dtype {actual.dtype}, expected {expected.dtype}")
    if expected.dtype.kind not in "fiub":
        same = bool((actual.astype(str) == expected.astype(str)).all())
        return Difference(output, trial, same, None if same else "its values differ")

    problem, magnitude = None, np.abs(expected.astype(np.float64))
    if expected.dtype.kind == "f":
        finite = np.isfinite(actual) & np.isfinite(expected)
        clashes = ~finite & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        if clashes.any():
            problem = f"NaN or Inf differs in {clashes.sum()} element(s), first at {list(_index(clashes))}"
        magnitude = np.where(finite, magnitude, 0)
        errors = np.abs(np.where(finite, actual, 0).astype(np.float64) - np.where(finite, expected, 0))
        relative = tolerance.relative(actual, expected)
        unit, atol, rtol = "value", relative * float(magnitude.max(initial=0)) + step, relative
    else:
        # Rounding may move a quantized value by a step, but an index or a flag must be exact.
        errors = np.abs(actual.astype(np.int64) - expected.astype(np.int64)).astype(np.float64)
        unit, atol, rtol = "steps", float(step > 0 and expected.dtype.kind != "b"), 0.0
    atol = atol if tolerance.atol is None else tolerance.atol
    rtol = rtol if tolerance.rtol is None else tolerance.rtol
    if not errors.size:
        return Difference(output, trial, True, None, 0.0, 0.0, None, unit, atol, rtol, 0.0)
    needed = max(float((errors - rtol * magnitude).max()), 0.0)
    return Difference(
        output,
        trial,
        passed=problem is None and needed <= atol,
        problem=problem,
        max_error=float(errors.max()),
        mean_error=float(errors.mean()),
        worst_index=_index(errors),
        unit=unit,
        atol=atol,
        rtol=rtol,
        passing_atol=None if problem else _rounded_up(needed),
        picture=error_map(errors),
    )


def _index(values: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(np.argmax(values), values.shape))


def _rounded_up(value: float) -> float:
    """To three digits, so that the figure we print really passes."""
    rounded = float(f"{value:.3g}")
    return rounded if rounded >= value else float(f"{rounded + 10 ** (math.floor(math.log10(value)) - 2):.3g}")


def is_nearly_constant(values: Array) -> bool:
    """Whether almost every element equals its channel's median, as in an empty mask."""
    if values.size < 2 or values.dtype.kind not in "fiub":
        return False
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    margin = 1e-3 * max(1.0, float(np.abs(values).max()))
    columns = [values.reshape(-1, 1)]
    if values.ndim > 2:
        columns += [np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis]) for axis in (1, -1)]
    candidates = [columns[0], *(column for column in columns[1:] if len(column) >= 16 * column.shape[1])]
    return any((np.abs(column - np.median(column, axis=0)) <= margin).mean() > 0.99 for column in candidates)
