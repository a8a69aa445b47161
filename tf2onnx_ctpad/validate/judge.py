"""Deciding whether a model's outputs equal those of its reference. Every comparison goes through here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tf2onnx_ctpad.data.blocks import blocks
from tf2onnx_ctpad.ir.dependence import upstream
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, is_op
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.runtime.runnable import OutputTraits, Runnable
from tf2onnx_ctpad.runtime.sessions import SessionSettings
from tf2onnx_ctpad.validate import onnx_outputs, randomness, ties
from tf2onnx_ctpad.validate.comparison import Difference, Tolerance, beside_mask, compare, is_masked, mismatch
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.policies import STRICT, Allowance, Policy, weigh

_FEWEST_STEPS = 16  # With fewer steps over the reference's range, one step would let nearly anything pass.
_QUANTIZER_PERTURBATION = 2e-3  # It moves a value by up to half a step of an 8-bit quantizer.
_FLOAT32_PERTURBATION = 1e-5  # This is the rounding of a hundred layers. A larger one would explain a wrong gain.
_NEGLIGIBLE = 1e-5  # This is a share of the largest input.
_MOST_FLIPS = 0.01  # The share of the elements that a few decisions at ties can change downstream.


@dataclass(frozen=True)
class Judge:
    loaded: OnnxModel
    model: Runnable  # This runs `loaded`, perhaps under other names for its inputs and outputs.
    settings: SessionSettings
    evidence: Evidence
    policy: Policy = STRICT
    tolerance: Tolerance = field(default_factory=Tolerance)
    measured: frozenset[str] = frozenset()  # A measure such as Dice decides on these outputs, so no excuse is sought.
    seeks_ties: bool = True

    @functools.cached_property
    def scope(self) -> Scope:
        return graph_of(self.loaded)

    def on(self, evidence: Evidence, **changes: Any) -> Judge:
        """Return this judge with other evidence. The model is not indexed again."""
        other = replace(self, evidence=evidence, **changes)
        vars(other)["scope"] = self.scope
        return other

    def results(self) -> list[list[Array]]:
        """Return the model's outputs for each trial."""
        return self.model.run_calls([trial.feed for trial in self.evidence.trials])

    def differences(self, results: list[list[Array]] | None = None) -> tuple[Difference, ...]:
        """Return a `Difference` for each output of each trial, except where the policy finds nothing to compare."""
        return tuple(self._differences(results or self.results()))

    def passes(self) -> bool:
        return all(difference.passed for difference in self._differences(self.results()))

    def _differences(self, calls: list[list[Array]]) -> Iterator[Difference]:
        comparisons = (
            _OutputComparison(self, name, number, np.asarray(actual))
            for number, results in enumerate(calls)
            for name, actual in zip(self.model.outputs, results, strict=True)
        )
        return (comparison.difference() for comparison in comparisons if not comparison.has_nothing_to_compare())

    def traits(self, output: str) -> OutputTraits:
        """Return the reference's traits, but with the float16 of either side, since that is the user's own choice."""
        theirs = self.evidence.traits.get(output, OutputTraits())
        ours = self.model.traits.get(output, OutputTraits())
        return replace(theirs, float16_layers=max(ours.float16_layers, theirs.float16_layers))


class _OutputComparison:
    """The comparison of one output in one trial. Evidence is gathered only when the plain comparison fails."""

    def __init__(self, judge: Judge, name: str, number: int, actual: Array) -> None:
        self._judge = judge
        self._evidence = judge.evidence
        self._name = name
        self._number = number
        self._actual = actual
        self._trial = judge.evidence.trials[number]
        self._expected = self._trial.expected[name]
        self._traits = judge.traits(name)
        self._is_coarse = bool(self._traits.float16_layers or self._traits.is_quantized)
        share = judge.policy.coarse_share if self._is_coarse else judge.policy.share_of_range
        self._tolerance = replace(judge.tolerance, share_of_range=share)
        self._rounding = self._tolerance.relative(self._expected, self._traits.float16_layers)
        self._is_steady: Array | None = None  # False where the reference varies between runs.
        is_large = randomness.is_large(*self._trial.feed.values(), self._expected)
        self._search = randomness.BRIEF if is_large else randomness.THOROUGH

    def has_nothing_to_compare(self) -> bool:
        if not self._judge.policy.skips_undefined or mismatch(self._actual, self._expected):
            return False
        is_defined = np.isfinite(self._expected).any() if self._expected.dtype.kind == "f" else self._expected.size
        return not is_defined or self._name in self._trial.overflowing

    def difference(self) -> Difference:
        if problem := mismatch(self._actual, self._expected):
            return Difference(self._name, self._number, False, problem)
        if self._name in self._trial.random_runs:
            return self._of_random_output(self._trial.random_runs[self._name])
        difference = self._of_values(self._actual)
        has_random_op = self._judge.model.traits.get(self._name, OutputTraits()).is_random
        return self._of_rarely_varying_output(difference) if self._traits.is_random and has_random_op else difference

    def _of_values(self, actual: Array) -> Difference:
        actual = self._without_undefined(actual)
        difference = self._compared(actual)
        if difference.passed or difference.problem or self._name in self._judge.measured:
            return difference
        allows_drift = self._judge.policy.weighs_evidence or self._is_behind_instance_normalization()
        if allows_drift and (drift := self._evidence.drift_of_long_sums(self._number, self._name)):
            self._tolerance = replace(self._tolerance, least_relative=drift)
            difference = self._compared(actual)
        if not difference.passed and self._judge.seeks_ties and self._can_flip():
            agrees = self._agreement(difference)
            judge = self._judge
            flipped = ties.at_ties(
                judge.loaded, judge.settings, self._trial.feed, self._name, self._rounding, agrees, ~agrees(actual)
            )
            actual = np.where(flipped, self._expected, actual)
            difference = replace(self._compared(actual), ties=int(flipped.sum()))
        if difference.passed or not self._judge.policy.weighs_evidence:
            return difference
        excuse = self._allowance(actual, difference)
        return replace(difference, passed=excuse is not None, excuse=excuse)

    def _without_undefined(self, actual: Array) -> Array:
        """Hide differences at NaN and Inf. Engines differ in how far those spread, but not in most elements."""
        expected = self._expected
        if not self._judge.policy.skips_undefined or expected.dtype.kind != "f" or np.isfinite(expected).all():
            return actual
        spreads = np.isnan(expected).any() and np.isfinite(actual[np.isfinite(expected)]).mean() > 0.5
        return np.where(np.isfinite(expected) & (np.isfinite(actual) | (not spreads)), actual, expected)

    def _compared(self, actual: Array) -> Difference:
        half = self._traits.float16_layers
        # With few digits, a small channel that comes from cancelling can be far off in a right model.
        by_channel = not (self._judge.policy.weighs_evidence and self._is_coarse)
        noise = None if self._name in self._judge.measured else self._noise
        return compare(
            self._name, self._number, actual, self._expected, self._tolerance, self._step, half, noise, by_channel
        )

    def _agreement(self, difference: Difference) -> Callable[[Array], Array]:
        """Return a test of which elements are within the tolerance that `difference` was judged by."""

        def agrees(values: Array) -> Array:
            result = np.empty(values.shape, bool)
            for block in blocks(values.shape):
                reference = np.asarray(self._expected[block], np.float64)
                limits = (difference.atol or 0) + (difference.rtol or 0) * np.abs(reference)
                with np.errstate(invalid="ignore"):
                    result[block] = (np.abs(values[block] - reference) <= limits) | ~np.isfinite(reference)
            return result

        return agrees

    def _noise(self) -> Array:
        return self._steady_noise

    @functools.cached_property
    def _steady_noise(self) -> Array:
        evidence, number, name = self._evidence, self._number, self._name
        if not self._judge.policy.weighs_evidence:
            moved = evidence.noise(number, name, self._rounding)
        elif self._is_coarse:
            moved = evidence.noise(
                number, name, max(self._rounding, _QUANTIZER_PERTURBATION * self._traits.is_quantized)
            )
        else:
            moved = np.maximum(evidence.noise(number, name, _FLOAT32_PERTURBATION), evidence.roughness(number, name))
        return moved if self._is_steady is None else np.asarray(moved * self._is_steady)

    def _allowance(self, actual: Array, difference: Difference) -> Allowance | None:
        masked = is_masked(self._expected)
        is_finite = np.isfinite(self._expected)
        with np.errstate(invalid="ignore"):
            errors = np.abs(actual.astype(np.float64) - self._expected)
        errors = np.where(~is_finite | (masked & self._agreement(difference)(actual)), 0, errors)
        inputs = [np.abs(value).max(initial=0) for value in self._trial.feed.values() if value.dtype.kind == "f"]
        negligible = _NEGLIGIBLE * float(max(inputs, default=0))
        if difference.is_small_channel and not masked.any():  # Its own noise has already widened its limit.
            is_rounding = errors[difference.worst_index] <= negligible
            return Allowance("rounding", float(self._noise().max()), is_conclusive=True) if is_rounding else None
        is_quantized = self._traits.is_quantized
        evidence = {"the steps of its quantizers" if is_quantized else "rounding": self._noise()}
        if is_quantized:
            evidence["its own other kernels"] = self._evidence.kernel_gap(self._number, self._name)
        evidence = {cause: beside_mask(moved, masked) for cause, moved in evidence.items()}
        excuse = weigh(errors, evidence, difference.value_range or 0, negligible, is_quantized)
        if excuse is None and difference.ties and (errors > (difference.atol or 0)).mean() < _MOST_FLIPS:
            return Allowance("decisions at ties", float(errors.max()), is_conclusive=False)
        largest = max(errors.max(), np.abs(self._expected).max(initial=0, where=is_finite))
        if excuse is None and largest <= negligible and np.unique(self._expected).size <= _FEWEST_STEPS:
            # Large values have cancelled, and left only a few units of their last place.
            return Allowance("rounding", float(self._noise().max()), is_conclusive=False)
        return excuse

    def _is_behind_instance_normalization(self) -> bool:
        """In `check`, only that op is allowed the reference's drift, since it sums more exactly than TensorFlow."""
        return any(is_op(node, "InstanceNormalization") for node in upstream(self._judge.scope, self._name))

    def _can_flip(self) -> bool:
        scope, feed = self._judge.scope, self._trial.feed
        is_own = self._name in scope.outputs and feed.keys() <= scope.inputs
        return is_own and ties.has_decisions(scope, self._name, feed)

    @functools.cached_property
    def _step(self) -> float:
        """The output's resolution, below which an error means nothing. The reference must have it too."""
        scope, name, expected = self._judge.scope, self._name, self._expected
        if expected.dtype.kind not in "fiu" or not expected.size or name not in scope.outputs:
            return 0.0
        span = float(expected.max()) - float(expected.min())
        is_quantized = self._traits.is_quantized
        if expected.dtype.kind != "f":
            is_fine = is_quantized or span >= _FEWEST_STEPS
            return float(is_fine and onnx_outputs.is_rounded(scope, name))
        step = onnx_outputs.quantizer_step(scope, name)
        if step and (is_quantized or span >= _FEWEST_STEPS * step):
            steps = (
                (np.asarray(expected[block], np.float64) - expected.flat[0]) / step for block in blocks(expected.shape)
            )
            if all(np.abs(own - own.round()).max() < 0.01 for own in steps):
                return step
        return onnx_outputs.approximation(scope, name)

    def _model_runs(self, count: int) -> Iterator[Array]:
        return (self._evidence.rerun(self._judge.model, self._number, self._name) for _ in range(count))

    def _reference_runs(self, count: int) -> Iterator[Array]:
        return self._evidence.reference_runs(self._number, self._name, count)

    def _of_random_output(self, random_runs: Array) -> Difference:
        """A random op explains only the elements that vary between the reference's runs. The rest must agree."""
        if self._expected.dtype.kind in "fiub" and (self._evidence.reference or len(random_runs) >= randomness.RUNS):
            self._is_steady = (random_runs == self._expected).all(axis=0)
            agrees = self._agreement(self._compared(self._expected))
            wrong = self._is_steady & ~agrees(self._actual)
            runs, share = self._search.runs, self._search.chance_share
            wrong = randomness.always(wrong, (~agrees(run) for run in self._model_runs(runs)), share)
            wrong = randomness.always(wrong, (run == self._expected for run in self._reference_runs(runs)), share)
            difference = self._of_values(np.where(wrong, self._actual, self._expected))
            if not difference.passed:
                return difference
        scale = float(np.abs(np.nan_to_num(random_runs.astype(np.float64), posinf=0, neginf=0)).max())
        allowance = self._tolerance.atol or (self._rounding + self._tolerance.share_of_range) * scale
        problem = randomness.problem_with(self._model_runs, random_runs, allowance)
        if problem and self._evidence.reference:  # A right model fails by chance once in some thousands of tests.
            problem = randomness.problem_with(
                self._model_runs, np.stack(list(self._reference_runs(len(random_runs)))), allowance
            )
        return Difference(self._name, self._number, problem is None, problem, is_random=True)

    def _of_rarely_varying_output(self, first: Difference) -> Difference:
        """Compare random outputs whose reference runs were all equal. Either side may still hit a rare value."""
        if first.problem:
            return first
        agrees = self._agreement(first)
        if first.passed and all(
            agrees(run).all() or np.array_equal(run, self._actual)
            for run in self._model_runs(self._search.confirmations)
        ):
            return first
        if any(randomness.varies(np.stack([run, self._expected])) for run in self._reference_runs(self._search.runs)):
            return Difference(self._name, self._number, True, is_random=True)
        runs = [self._compared(self._without_undefined(run)) for run in self._model_runs(self._search.runs)]
        failures = [run for run in runs if not run.passed]
        if len(failures) < self._search.not_rare:
            return Difference(self._name, self._number, True, is_random=True)
        return first if len(failures) == len(runs) else failures[0]
