"""What the reference shows about how far off a right model may be. Nothing here looks at the model under test."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.data.blocks import blocks
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, OutputTraits, Runnable
from tf2onnx_ctpad.validate.tracing import inner_values
from tf2onnx_ctpad.validate.trials import Trial

_PERTURBED_RUNS = 3
_STEP = 3e-4  # Its square, and so the curvature that it meets, is below float32's rounding.
_ROUNDING_OF_THE_LARGEST = 1e-6  # This is assumed where the inputs cannot be perturbed.
_PERTURBED_INTEGERS = 0.05  # The share of a quantized input's elements that move by one step.
_DRIFT_FOR_EACH_POSITION = 2**-28
_MOST_DRIFT = 2e-3
_DRIFT_MARGIN = 4
Step = tuple[int, float]  # The seed and the relative size of a perturbation.
Gather = Callable[[Array, Array, Array], Array]  # It takes what is gathered so far, a result, and the unperturbed one.


@dataclass(frozen=True)
class Evidence:
    trials: Sequence[Trial]
    traits: Mapping[str, OutputTraits]
    reference: Runnable | None = None  # None for a bundle, which cannot run again.
    is_tensorflow: bool = False
    _moved: dict[tuple[object, ...], list[list[Array]]] = field(default_factory=dict, init=False, compare=False)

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
        is_quantized = self.traits.get(name, OutputTraits()).is_quantized
        if self.reference and any(_is_rounded(value, is_quantized) for value in trial.feed.values()):
            return self._movement(number, name, [(seed, amount) for seed in range(_PERTURBED_RUNS)], _add_distance)
        if name in trial.noise:
            return trial.noise[name]
        values = trial.expected[name]
        largest = max((np.abs(_finite(values[block])).max() for block in blocks(values.shape)), default=0)
        return np.broadcast_to(_ROUNDING_OF_THE_LARGEST * largest, values.shape)

    def roughness(self, number: int, name: str) -> Array:
        """Return the reference's own rounding error in each element, also where large inner values cancel.

        The inputs take a step forwards and the same step back, large enough to change every rounding. The response to
        the step cancels in the sum of the two results.
        """
        return np.asarray(np.abs(self._movement(number, name, [(0, _STEP), (0, -_STEP)], _add_half, needs_all=True)))

    def _movement(self, number: int, name: str, steps: list[Step], add: Gather, needs_all: bool = False) -> Array:
        """Gather how the outputs move under each perturbation. Only one perturbed run is held at a time."""
        if self.reference is None:
            return np.zeros(self.trials[number].expected[name].shape)
        is_quantized = self.traits.get(name, OutputTraits()).is_quantized
        # Calls in a row are perturbed together and once, or each would have to repeat all those before it.
        numbers = range(len(self.trials)) if self.reference.is_stateful else range(number, number + 1)
        if any(earlier != numbers for earlier, *_ in self._moved):
            self._moved.clear()
        key = (numbers, is_quantized, *steps)
        if key not in self._moved:
            trials = [self.trials[own] for own in numbers]
            self._moved[key] = _gathered(self.reference, trials, steps, is_quantized, add, needs_all)
        return self._moved[key][numbers.index(number)][list(self.reference.outputs).index(name)]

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
        positions = max((value[0].size / value.shape[channel_axes(value.shape)[0]] for value in images), default=0)
        bound = float(min(positions * _DRIFT_FOR_EACH_POSITION, _MOST_DRIFT)) if self.is_tensorflow else 0.0
        if not bound or self.reference is None:
            return bound
        inspector = self.reference.inspector
        means = [item for item in inspector.ops(trial.feed).values if item.op_type.lower() in ("mean", "sum")]
        fed = [value for value in trial.feed.values() if value.ndim > 2]
        results: dict[str, Array] = {}
        try:
            results.update(inner_values(inspector, trial.feed, [item.tensor for item in means]) if means else ())
            operands = inner_values(inspector, trial.feed, [item.reads[0] for item in means]) if means else ()
            errors = {
                item.tensor: _error_of_sum(terms, results.get(item.tensor), item.op_type)
                for operand, terms in operands
                for item in means
                if item.reads[0] == operand
            }
        except CtpadError:  # It is too large to look into.
            return bound
        of_the_input = [item for item in means if item.tensor not in errors and len(fed) == 1]
        errors |= {item.tensor: _error_of_sum(fed[0], results.get(item.tensor), item.op_type) for item in of_the_input}
        return min(bound, _DRIFT_MARGIN * sum(errors.values()))


def is_from_tensorflow(engine: str) -> bool:
    """Go by the engine's name, since that is all that a bundle records."""
    return engine.startswith(("TensorFlow", "TFLite"))


def _is_rounded(value: Array, is_quantized: bool) -> bool:
    """Return whether an input may carry rounding. A mask's 0 and 1 are exact, and any change alters what it hides."""
    if value.dtype.kind == "f":
        return any(not np.isin(value[block], (0, 1)).all() for block in blocks(value.shape))
    return is_quantized and value.dtype.kind in "iu" and value.dtype.itemsize <= 2


def _gathered(
    reference: Runnable, trials: list[Trial], steps: list[Step], is_quantized: bool, add: Gather, needs_all: bool
) -> list[list[Array]]:
    """Return an array for each output of each trial. With `needs_all`, a run that is missing makes it zero."""
    expected = [np.asarray(trial.expected[name]) for trial in trials for name in reference.outputs]
    found = [np.zeros(value.shape, np.float64 if value.itemsize > 4 else np.float32) for value in expected]
    counts = [0] * len(found)

    def moved(feed: Feed, amount: float, random: np.random.Generator) -> Feed:
        rounded = {name: value for name, value in feed.items() if _is_rounded(value, is_quantized)}
        return feed | {name: _perturbed(value, amount, random) for name, value in rounded.items()}

    def gather(calls: list[list[Array]]) -> None:
        for index, result in enumerate(map(np.asarray, itertools.chain(*calls))):
            if result.shape == expected[index].shape and result.dtype.kind in "fiub":
                counts[index] += 1
                for block in blocks(result.shape):
                    found[index][block] = add(found[index][block], result[block], _finite(expected[index][block]))

    for seed, amount in steps:
        random = np.random.default_rng(seed)
        with suppress(Exception):  # A perturbed input may leave the range that the reference takes.
            gather(reference.run_calls([moved(trial.feed, amount, random) for trial in trials]))
    found = [own * 0 if needs_all and count < len(steps) else own for own, count in zip(found, counts, strict=True)]
    return [found[start : start + len(reference.outputs)] for start in range(0, len(found), len(reference.outputs))]


def _add_distance(gathered: Array, result: Array, values: Array) -> Array:
    return np.asarray(np.fmax(gathered, _distance(result, values)))


def _add_half(gathered: Array, result: Array, values: Array) -> Array:
    return np.asarray(gathered + (_finite(result) - values) / 2)


def _perturbed(value: Array, amount: float, random: np.random.Generator) -> Array:
    signs = random.integers(0, 2, value.shape, np.int8) * np.int8(2) - np.int8(1)
    if value.dtype.kind == "f":
        moved = np.asarray(value * signs, value.dtype)
        moved *= value.dtype.type(amount)
        moved += value
        return moved
    limits = np.iinfo(value.dtype)
    steps = signs * (random.random(value.shape) < _PERTURBED_INTEGERS)
    return np.asarray(np.clip(value + steps, limits.min, limits.max), value.dtype)


def _finite(values: Array) -> Array:
    return np.asarray(np.nan_to_num(np.asarray(values, np.float64), posinf=0, neginf=0))


def _distance(result: Array, values: Array) -> Array:
    if result.shape != values.shape:
        return np.zeros(values.shape)
    return np.asarray(np.nan_to_num(np.abs(result - values), posinf=0))


def _error_of_sum(terms: Array, mean: Array | None, op_type: str) -> float:
    """Return a mean's or sum's error as a share of its terms' deviation. The axes that fit best are taken."""
    if mean is None or not terms.size or terms.dtype.kind != "f":
        return 0.0
    if op_type.lower() == "sum":
        mean = mean.astype(np.float64) * mean.size / terms.size
    errors = []
    for count in range(1, terms.ndim + 1):
        for axes in itertools.combinations(range(terms.ndim), count):
            kept = [size for axis, size in enumerate(terms.shape) if axis not in axes and size != 1]
            if kept == [size for size in mean.shape if size != 1]:
                gap = np.abs(terms.mean(axes, np.float64).ravel() - mean.ravel())
                errors.append(float((gap / np.maximum(terms.std(axes, np.float64).ravel(), 1e-30)).max()))
    return min(errors, default=0.0)
