"""Comparing a model's outputs with those of its trials, with only the allowances that the reference has earned."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tf2onnx_ctpad.conv_transpose.dialect import open_editor
from tf2onnx_ctpad.graph.dependence import upstream
from tf2onnx_ctpad.graph.nodes import Array, is_op
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.measuring import onnx_outputs, randomness, ties
from tf2onnx_ctpad.measuring.comparison import Difference, Tolerance, compare, mismatch
from tf2onnx_ctpad.measuring.trials import Trial
from tf2onnx_ctpad.runtime.runnable import Feed, OutputTraits, Runnable
from tf2onnx_ctpad.runtime.sessions import SessionSettings

_FEWEST_STEPS = 16  # over the reference's range. With fewer, one step would let nearly anything pass
_ROUNDING_OF_THE_LARGEST = 1e-6  # for a model whose inputs cannot be nudged
_DRIFT_FOR_EACH_POSITION = 2**-28
_MOST_DRIFT = 2e-3


@dataclass(frozen=True)
class Judge:
    loaded: OnnxFile
    model: Runnable  # `loaded`, perhaps under other names for its ends
    settings: SessionSettings
    tolerance: Tolerance
    reference_traits: Mapping[str, OutputTraits]

    @functools.cached_property
    def scope(self) -> Scope:
        return open_editor(self.loaded.model, self.loaded.read_external).root

    def differences(self, trials: Sequence[Trial]) -> tuple[Difference, ...]:
        calls = self.model.run_calls([trial.feed for trial in trials])
        return tuple(
            self._difference(name, number, trial, np.asarray(actual))
            for number, (trial, results) in enumerate(zip(trials, calls, strict=True))
            for name, actual in zip(self.model.outputs, results, strict=True)
        )

    def traits(self, output: str) -> OutputTraits:
        """Of the reference, but with the float16 of either side."""
        theirs = self.reference_traits.get(output, OutputTraits())
        ours = self.model.traits.get(output, OutputTraits())
        return replace(theirs, float16_layers=max(ours.float16_layers, theirs.float16_layers))

    def _difference(self, name: str, number: int, trial: Trial, actual: Array) -> Difference:
        expected = trial.expected[name]
        if problem := mismatch(actual, expected):
            return Difference(name, number, False, problem)
        half = self.traits(name).float16_layers
        tolerance = replace(self.tolerance, least_relative=self._drift_of_long_sums(name, trial))
        rounding = tolerance.relative(expected, half)
        if name in trial.draws:
            return self._random_difference(name, number, trial, rounding)

        def noise() -> Array:
            return self.noise(trial.feed, name, actual, rounding)

        def compared(values: Array) -> Difference:
            by_channel = None if self.tolerance.share_of_range else noise
            return compare(name, number, values, expected, tolerance, self._step(name, expected), half, by_channel)

        difference = compared(actual)
        if difference.passed or difference.problem or not self.can_flip(name, trial.feed):
            return difference

        def agrees(values: Array) -> Array:
            reference = expected.astype(np.float64)
            return np.asarray(
                np.abs(values - reference) <= (difference.atol or 0) + (difference.rtol or 0) * np.abs(reference)
            )

        flipped = ties.at_ties(self.loaded, self.settings, trial.feed, name, rounding, agrees, ~agrees(actual))
        return replace(compared(np.where(flipped, expected, actual)), ties=int(flipped.sum()))

    def _drift_of_long_sums(self, name: str, trial: Trial) -> float:
        """TensorFlow adds an image's positions one by one in float32. InstanceNormalization is nearer to the truth."""
        nodes = upstream(self.scope, name)
        if not any(is_op(node, "InstanceNormalization") for node in nodes):
            return 0.0
        images = [value for value in (*trial.feed.values(), trial.expected[name]) if value.ndim > 2 and value.size]
        positions = max((value[0].size / min(value.shape[1], value.shape[-1]) for value in images), default=0)
        return float(min(positions * _DRIFT_FOR_EACH_POSITION, _MOST_DRIFT))

    def can_flip(self, name: str, feed: Feed) -> bool:
        is_own = name in self.scope.outputs and feed.keys() <= self.scope.inputs
        return is_own and ties.has_decisions(self.scope, name, feed)

    def _random_difference(self, name: str, number: int, trial: Trial, rounding: float) -> Difference:
        expected = trial.draws[name]
        position = self.model.outputs.index(name)
        runs = [results[position] for results in self.model.run_calls([trial.feed] * len(expected))]
        allowance = self.tolerance.atol or rounding * float(np.abs(expected.astype(np.float64)).max())
        problem = randomness.problem_with(np.stack(runs), expected, allowance)
        return Difference(name, number, problem is None, problem, is_random=True)

    def noise(self, feed: Feed, name: str, actual: Array, nudge: float) -> Array:
        """How far each element of the output moves when the inputs move by the share `nudge` of their values."""
        values = np.nan_to_num(actual.astype(np.float64), posinf=0, neginf=0)
        floats = [key for key, value in feed.items() if value.dtype.kind == "f"]
        if not floats:
            return np.full(values.shape, _ROUNDING_OF_THE_LARGEST * np.abs(values).max(initial=0))
        random = np.random.default_rng(0)
        moved = np.zeros(values.shape)
        for _ in range(3):
            factors = {key: 1 + nudge * random.choice([-1, 1], feed[key].shape) for key in floats}
            nudged = feed | {key: np.asarray(feed[key] * factors[key], feed[key].dtype) for key in floats}
            result = self.model.run(nudged)[self.model.outputs.index(name)]
            if result.shape == values.shape:
                moved = np.fmax(moved, np.nan_to_num(np.abs(result - values), posinf=0))
        return moved

    def _step(self, name: str, expected: Array) -> float:
        """The output's resolution, below which an error means nothing. The model cannot set it for itself."""
        if expected.dtype.kind not in "fiu" or not expected.size or name not in self.scope.outputs:
            return 0.0
        values = expected.astype(np.float64)
        is_quantized = self.traits(name).is_quantized
        if expected.dtype.kind != "f":
            is_fine = is_quantized or np.ptp(values) >= _FEWEST_STEPS
            return float(is_fine and onnx_outputs.is_rounded(self.scope, name))
        step = onnx_outputs.quantizer_step(self.scope, name)
        if step and (is_quantized or np.ptp(values) >= _FEWEST_STEPS * step):
            steps = (values - values.flat[0]) / step
            if np.abs(steps - steps.round()).max() < 0.01:  # the reference has the same resolution
                return step
        return onnx_outputs.approximation(self.scope, name)
