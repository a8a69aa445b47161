"""Comparing a random output, by testing whether the runs of the model and the reference can be told apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array

RUNS = 16  # The number of runs of each side.
_MOST_SAMPLED_ELEMENTS = 1 << 24  # This limits one input or output, summed over all runs.
_SPLITS = 20_000  # A right model fails each of the three tests about once in this many checks.
_LEAST_SPREAD_RATIO = 1.1
_MANY = 100_000  # This many elements make the statistics of a single run meaningful.
_CHANCE_MARGIN = 100  # Two runs say little of how far a third can be from them.


@dataclass(frozen=True)
class Search:
    """How hard to look for a rare value before a difference is called a fault."""

    confirmations: int  # Further runs of a model that agrees.
    runs: int  # Runs of each side, where they disagree.
    not_rare: int  # If one side has a value in this many runs and the other never, chance is no explanation.
    chance_share: float  # The share of the elements that may differ in every run by chance.


THOROUGH = Search(4, 32, 10, 0)
BRIEF = Search(1, 4, 4, 0.01)  # This is for a model whose runs take seconds.


def is_large(*values: Array) -> bool:
    """Return whether a model with these inputs and outputs is too slow to be run many times."""
    return any(value.size * RUNS > _MOST_SAMPLED_ELEMENTS for value in values)


def varies(runs: Array) -> bool:
    return bool(((runs != runs[0]) & (runs == runs)).any())


def _gross_difference(actual: Array, expected: Array) -> str | None:
    """Compare the mean and spread of each run's elements, for an output so large that few runs were made."""
    for name, measure in (("mean", np.mean), ("spread", np.std)):
        ours, theirs = (np.array([measure(run, dtype=np.float64) for run in runs]) for runs in (actual, expected))
        chance = _CHANCE_MARGIN * max(np.ptp(ours), np.ptp(theirs))
        if abs(ours.mean() - theirs.mean()) > chance + (_LEAST_SPREAD_RATIO - 1) * expected.std(dtype=np.float64):
            return f"the {name} of its elements is {ours.mean():.3g}, and the reference's is {theirs.mean():.3g}"
    return None


def always(elements: Array, conditions: Iterable[Array], chance_share: float) -> Array:
    """Return those `elements` for which each of `conditions` holds, or none as soon as chance can explain them."""
    pending = iter(conditions)
    while elements.sum() > chance_share * elements.size:
        if (condition := next(pending, None)) is None:
            return elements
        elements = elements & condition
    return np.zeros_like(elements)


def problem_with(model_runs: Callable[[int], Iterator[Array]], expected: Array, allowance: float) -> str | None:
    """Return how the model's runs differ from those stacked in `expected`. A mean may be off by `allowance`."""
    actual = np.stack(list(model_runs(len(expected))))
    if not varies(actual) and not any(varies(np.stack([run, actual[0]])) for run in model_runs(8 * len(expected))):
        return "the reference is random, and the model gives the same in every run" if varies(expected) else None
    if len(expected) < RUNS:
        return _gross_difference(actual, expected) if expected[0].size > _MANY else None
    pooled = np.nan_to_num(
        np.concatenate([actual, expected]).reshape(2 * RUNS, -1).astype(np.float64), posinf=0, neginf=0
    )
    pooled -= pooled.mean(axis=0)
    products = pooled @ pooled.T
    # The first row is the true split into two sides, and the others are what chance would give.
    sides = np.tile(np.repeat([1.0, -1.0], RUNS), (_SPLITS, 1))
    sides[1:] = np.random.default_rng(0).permuted(sides[1:], axis=1)
    gaps = np.einsum("si,ij,sj->s", sides, products, sides, optimize=True) / RUNS**2
    # The first statistic detects a shift of a few elements, and the second a small shift of all.
    for shifts in (np.sqrt(np.abs(gaps) / pooled.shape[1]), np.abs(sides @ pooled.mean(axis=1)) / RUNS):
        if shifts[0] > max(shifts[1:].max(), allowance):
            return f"its mean over {RUNS} runs differs from the reference's"

    def spread(members: Array) -> Array:
        total = members @ np.diag(products) - np.einsum("si,ij,sj->s", members, products, members, optimize=True) / RUNS
        return np.asarray(np.sqrt(np.maximum(total, 1e-300)))

    ratios = spread((1 + sides) / 2) / spread((1 - sides) / 2)
    distances = np.abs(np.log(ratios))
    if distances[0] > max(distances[1:].max(), np.log(_LEAST_SPREAD_RATIO)):
        return f"its spread over {RUNS} runs is {ratios[0]:.2g} times the reference's"
    return None
