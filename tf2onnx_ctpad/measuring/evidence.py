"""What the reference shows about how far off a right model may be. Nothing here looks at the model under test."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring.trials import Trial
from tf2onnx_ctpad.runtime.runnable import Feed, OutputTraits, Runnable

_PERTURBED_RUNS = 3
_ROUNDING_OF_THE_LARGEST = 1e-6  # This is assumed where the inputs cannot be perturbed.
_PERTURBED_INTEGERS = 0.05  # The share of a quantized input's elements that move by one step.
_DRIFT_FOR_EACH_POSITION = 2**-28
_MOST_DRIFT = 2e-3
_DRIFT_MARGIN = 4


@dataclass(frozen=True)
class Evidence:
    trials: Sequence[Trial]
    traits: Mapping[str, OutputTraits]
    reference: Runnable | None = None  # None for a bundle, which cannot run again.
    is_tensorflow: bool = False
    _perturbed: dict[object, list[list[list[Array]]]] = field(default_factory=dict, init=False, compare=False)

    @staticmethod
    def of(reference: Runnable, trials: Sequence[Trial]) -> Evidence:
        return Evidence(trials, reference.traits, reference, is_from_tensorflow(reference.engine))

    def rerun(self, runnable: Runnable, number: int, name: str) -> Array:
        """Run one trial again. State is first brought to where that trial found it."""
        earlier = [trial.feed for trial in self.trials[:number]] if runnable.is_stateful else []
        results = runnable.run_calls([*earlier, self.trials[number].feed])[-1]
        return np.asarray(results[list(runnable.outputs).index(name)])

    def reference_runs(self, number: int, name: str, count: int) -> Iterator[Array]:
        if self.reference:
            for _ in range(count):
                yield self.rerun(self.reference, number, name)

    def noise(self, number: int, name: str, amount: float) -> Array:
        """Return how far each element of the reference moves when its inputs are perturbed by a relative `amount`."""
        trial = self.trials[number]
        values = _finite(trial.expected[name])
        is_quantized = self.traits.get(name, OutputTraits()).is_quantized
        if self.reference is None or not any(_is_rounded(value, is_quantized) for value in trial.feed.values()):
            return trial.noise.get(
                name, np.full(values.shape, _ROUNDING_OF_THE_LARGEST * np.abs(values).max(initial=0))
            )
        # Calls in a row are perturbed together and once, or each would have to repeat all those before it.
        numbers = range(len(self.trials)) if self.reference.is_stateful else range(number, number + 1)
        key = (numbers, amount, is_quantized)
        if key not in self._perturbed:
            self._perturbed.clear()
            feeds = [self.trials[own].feed for own in numbers]
            self._perturbed[key] = list(_perturbed_runs(self.reference, feeds, amount, is_quantized))
        moved = np.zeros(values.shape)
        for calls in self._perturbed[key]:
            result = calls[numbers.index(number)][list(self.reference.outputs).index(name)]
            moved = np.fmax(moved, _distance(np.asarray(result), values))
        return moved

    def kernel_gap(self, number: int, name: str) -> Array:
        """Return how far the reference's own other kernels are from it. Only TFLite has a second set."""
        values = _finite(self.trials[number].expected[name])
        other = self.reference.with_other_kernels() if self.reference else None
        try:
            return _distance(self.rerun(other, number, name), values) if other else np.zeros(values.shape)
        except (RuntimeError, ValueError):  # That set lacks some ops.
            return np.zeros(values.shape)

    def drift_of_long_sums(self, number: int, name: str) -> float:
        """Return the relative error of the reference's own means, since TensorFlow adds one by one in float32.

        It is measured against float64, and bounded by what the size of the images can cause. A bundle gets that bound.
        """
        trial = self.trials[number]
        images = [value for value in (*trial.feed.values(), trial.expected[name]) if value.ndim > 2 and value.size]
        positions = max((value[0].size / min(value.shape[1], value.shape[-1]) for value in images), default=0)
        bound = float(min(positions * _DRIFT_FOR_EACH_POSITION, _MOST_DRIFT)) if self.is_tensorflow else 0.0
        if not bound or self.reference is None:
            return bound
        traced = self.reference.trace(trial.feed).values
        values = {item.tensor: item.value for item in traced}
        fed = [value for value in trial.feed.values() if value.ndim > 2]
        errors = (
            _error_of_mean(values.get(item.reads[0], fed[0] if len(fed) == 1 else None), item.value)
            for item in traced
            if item.op_type.lower() == "mean"
        )
        return min(bound, _DRIFT_MARGIN * sum(errors))


def is_from_tensorflow(engine: str) -> bool:
    """Go by the engine's name, since that is all that a bundle records."""
    return engine.startswith(("TensorFlow", "TFLite"))


def _is_rounded(value: Array, is_quantized: bool) -> bool:
    """Return whether an input may carry rounding. A mask's 0 and 1 are exact, and any change alters what it hides."""
    if value.dtype.kind == "f":
        return not np.isin(value, (0, 1)).all()
    return is_quantized and value.dtype.kind in "iu" and value.dtype.itemsize <= 2


def _perturbed_runs(
    reference: Runnable, feeds: Sequence[Feed], amount: float, is_quantized: bool
) -> Iterator[list[list[Array]]]:
    random = np.random.default_rng(0)

    def moved(value: Array) -> Array:
        return _perturbed(value, amount, random) if _is_rounded(value, is_quantized) else value

    for _ in range(_PERTURBED_RUNS):
        with suppress(Exception):  # A perturbed input may leave the range that the reference takes.
            yield reference.run_calls([{name: moved(value) for name, value in feed.items()} for feed in feeds])


def _perturbed(value: Array, amount: float, random: np.random.Generator) -> Array:
    signs = random.choice([-1, 1], value.shape)
    if value.dtype.kind == "f":
        return np.asarray(value * (1 + amount * signs), value.dtype)
    limits = np.iinfo(value.dtype)
    steps = signs * (random.random(value.shape) < _PERTURBED_INTEGERS)
    return np.asarray(np.clip(value + steps, limits.min, limits.max), value.dtype)


def _finite(values: Array) -> Array:
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _distance(result: Array, values: Array) -> Array:
    if result.shape != values.shape:
        return np.zeros(values.shape)
    return np.asarray(np.nan_to_num(np.abs(result - values), posinf=0))


def _error_of_mean(terms: Array | None, mean: Array | None) -> float:
    """Return the error of `mean` as a share of its terms' deviation. A trace has no axes, so the best fit is taken."""
    if terms is None or mean is None or not terms.size or terms.dtype.kind != "f":
        return 0.0
    errors = []
    for count in range(1, terms.ndim + 1):
        for axes in itertools.combinations(range(terms.ndim), count):
            kept = [size for axis, size in enumerate(terms.shape) if axis not in axes and size != 1]
            if kept == [size for size in mean.shape if size != 1]:
                gap = np.abs(terms.mean(axes, np.float64).ravel() - mean.ravel())
                errors.append(float((gap / np.maximum(terms.std(axes, np.float64).ravel(), 1e-30)).max()))
    return min(errors, default=0.0)
