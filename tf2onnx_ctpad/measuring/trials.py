"""Inputs together with the reference's outputs for them."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

import numpy as np

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring import randomness
from tf2onnx_ctpad.measuring.inputs import BASE_SIZINGS, FeedMaker, InputOptions, Sizing, further_sizings
from tf2onnx_ctpad.runtime.runnable import Feed, Runnable

_MOST_CHOSEN_ELEMENTS = 1 << 25  # of one input, where a smaller one has been tried
_CALLS = 4
_MOST_DRAWN_ELEMENTS = 1 << 24  # of an output, over all runs


@dataclass(frozen=True)
class Trial:
    feed: Feed
    expected: dict[str, Array]
    draws: dict[str, Array] = field(default_factory=dict)  # several runs of each output that is random on this feed

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in self.feed.items()}


@dataclass(frozen=True)
class Effort:
    further_sizes: int = 2
    draws: int = randomness.DRAWS
    seconds: float = float("inf")  # if the first run takes longer, it is the only one
    is_single: bool = False


def make_trials(
    reference: Runnable, options: InputOptions, notes: list[str], effort: Effort | None = None
) -> list[Trial]:
    """Run the reference at the first size that it accepts. Then at others, on negative values, and with flags on."""
    effort = effort or Effort()
    maker = _TrialMaker(reference, FeedMaker(reference.inputs, options), notes)
    started = time.monotonic()
    base, first = maker.first()
    trials = [first]
    if not effort.is_single and time.monotonic() - started < effort.seconds:
        trials += maker.further(base, effort.further_sizes) or maker.signed(base)
        trials += maker.flagged(trials[-1])
    if overflows(reference, first):
        notes.append("the reference casts values that do not fit, which is undefined: give --range or --data")
    if reference.is_stateful and not effort.is_single:
        trials = _as_calls_in_a_row(reference, trials)
    return [_with_draws(reference, trial, effort.draws) for trial in trials]


class _TrialMaker:
    def __init__(self, reference: Runnable, feeds: FeedMaker, notes: list[str]) -> None:
        self._reference = reference
        self._feeds = feeds
        self._notes = notes
        self._tried: list[dict[str, tuple[int, ...]]] = []
        self._refusal = ""

    def _run(self, feed: Feed) -> Trial | None:
        try:
            return Trial(feed, dict(zip(self._reference.outputs, self._reference.run(feed), strict=True)))
        except Exception as error:  # each engine refuses an input with its own kind of error
            self._refusal = summary(error)
            return None

    def _is_new(self, sizing: Sizing) -> bool:
        shapes = self._feeds.shapes(sizing)
        is_large = any(np.prod(shape, dtype=float) > _MOST_CHOSEN_ELEMENTS for shape in shapes.values())
        if shapes in self._tried or (self._tried and is_large):
            return False
        self._tried.append(shapes)
        return True

    def _described(self, sizing: Sizing) -> str:
        return ", ".join(f"{name}={list(shape)}" for name, shape in self._feeds.shapes(sizing).items())

    def first(self) -> tuple[Sizing, Trial]:
        refusals = []
        empty = None
        for sizing in filter(self._is_new, BASE_SIZINGS):
            trial = self._on_plain_values(sizing)
            if trial is None:
                refusals.append(f"{self._described(sizing)}: {self._refusal}")
            elif any(value.size for value in trial.expected.values()):
                self._notes += self._feeds.notes_on(sizing)
                return sizing, trial
            empty = empty or trial
        if empty:
            raise CtpadError("the reference's outputs are empty for these inputs, so there is nothing to compare")
        raise CtpadError(f"the reference cannot run on {refusals[0]}. Give --shape, --value or --data")

    def further(self, base: Sizing, count: int) -> list[Trial]:
        trials = []
        for sizing in filter(self._is_new, further_sizings(base)[:count] if self._feeds.chooses_sizes else []):
            trial = self._on_signed_values(sizing) or self._on_plain_values(sizing)
            if trial:
                trials.append(trial)
            else:
                self._notes.append(f"not tried at {self._described(sizing)}, which the reference refuses")
        return trials

    def signed(self, base: Sizing) -> list[Trial]:
        trial = self._on_signed_values(base)
        return [trial] if trial else []

    def _on_plain_values(self, sizing: Sizing) -> Trial | None:
        trials = (self._run(self._feeds.make(sizing, values)) for values in self._feeds.plain_values)
        return next(filter(None, trials), None)

    def _on_signed_values(self, sizing: Sizing) -> Trial | None:
        trials = (self._run(self._feeds.make(sizing, values)) for values in self._feeds.signed_values)
        trial = next(filter(None, trials), None)
        if trial is None:
            return None
        is_finite = all(np.isfinite(value).all() for value in trial.expected.values() if value.dtype.kind == "f")
        if is_finite and not overflows(self._reference, trial):
            return trial
        note = "not tried on negative values, for which the reference gives NaN or Inf, or overflows an integer"
        self._notes += [] if note in self._notes else [note]
        return None

    def flagged(self, base: Trial) -> list[Trial]:
        trials = []
        for name in self._feeds.free_flags:
            value = not base.feed.get(name, False)
            trial = self._run(base.feed | {name: np.array(value)})
            trials += [trial] if trial else []
            self._notes.append(f"{'also' if trial else 'not'} tried with {name}={str(value).lower()}")
        return trials


def overflows(reference: Runnable, trial: Trial) -> bool:
    """Whether the reference casts a float to an integer type that cannot hold it. Engines differ on the result."""
    if not any(traits.narrows for traits in reference.traits.values()):
        return False
    traced = reference.trace(trial.feed).values
    values = {item.tensor: item.value for item in traced}
    for item in traced:
        source = values.get(item.reads[0]) if item.op_type == "Cast" else None
        if source is not None and item.value is not None and source.dtype.kind == "f" and item.value.dtype.kind in "iu":
            limits = np.iinfo(item.value.dtype)
            if ((source <= limits.min - 1) | (source >= limits.max + 1)).any():
                return True
    return False


def _as_calls_in_a_row(reference: Runnable, trials: list[Trial]) -> list[Trial]:
    """State shows only from the second call on, and usually fits only one size."""
    feeds = [trial.feed for trial in trials if trial.shapes == trials[0].shapes]
    feeds = [feeds[index % len(feeds)] for index in range(max(len(feeds), _CALLS))]
    calls = reference.run_calls(feeds)
    return [
        Trial(feed, dict(zip(reference.outputs, results, strict=True)))
        for feed, results in zip(feeds, calls, strict=True)
    ]


def _with_draws(reference: Runnable, trial: Trial, count: int) -> Trial:
    """A random op may be on a branch that this feed does not take, so only running again tells."""
    suspects = [name for name, traits in reference.traits.items() if traits.is_random]
    if not suspects:
        return trial

    def drawn(count: int) -> dict[str, Array]:
        calls = [dict(zip(reference.outputs, item, strict=True)) for item in reference.run_calls([trial.feed] * count)]
        stacks = {name: np.stack([call[name] for call in calls]) for name in suspects}
        return {name: stack for name, stack in stacks.items() if randomness.varies(stack)}

    is_small = all(trial.expected[name].size * count <= _MOST_DRAWN_ELEMENTS for name in suspects)
    is_quick = all(value.size * count <= _MOST_DRAWN_ELEMENTS for value in trial.feed.values())
    return replace(trial, draws=drawn(count if is_small and is_quick else 2))
