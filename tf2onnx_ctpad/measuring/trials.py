"""Inputs together with the reference's outputs for them."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring import randomness
from tf2onnx_ctpad.measuring.comparison import is_huge, is_masked
from tf2onnx_ctpad.measuring.inputs import FeedMaker, InputOptions
from tf2onnx_ctpad.measuring.samples import Sample, samples_of, spread
from tf2onnx_ctpad.measuring.sizings import Sizing, base_sizings, further_sizings
from tf2onnx_ctpad.runtime.runnable import Feed, Runnable

_MOST_CHOSEN_ELEMENTS = 1 << 23  # This limits one input, once a smaller one has been tried.
_MOST_SEARCHED_ELEMENTS = 1 << 20  # This limits one input, once a smaller one has given outputs.
_FEWEST_COSTLY_ELEMENTS = 1 << 14  # An input this large is costly, since attention needs memory for its square.
_MOST_INNER_ELEMENTS = 1 << 26  # This limits one tensor, at a size of our own choosing.
_MOST_TRACED_ELEMENTS = 1 << 28  # This limits all tensors together.
_MOST_JUDGED_ELEMENTS = 1 << 24  # This limits the outputs, where a smaller second size can be tried.
_CALLS = 4
_MOST_PIECES = 16  # TensorFlow runs each call of a recurrent model eagerly, and several times over.
MOST_HELD_FILES = 32


class NoUsableInput(CtpadError):
    """The reference gives no outputs for any input that we can make up."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. Give --shape, --value or --data")
        self.reason = reason


@dataclass(frozen=True)
class Trial:
    feed: Feed
    expected: dict[str, Array]
    random_runs: dict[str, Array] = field(default_factory=dict)  # Repeated runs of each output that is random here.
    noise: dict[str, Array] = field(default_factory=dict)  # In a bundle, how far rounding moves each output.
    overflowing: frozenset[str] = frozenset()  # Outputs that are undefined, because a cast upstream overflows.
    has_chosen_sizes: bool = False  # Whether we chose the sizes, and not the model or the user.
    file: str | None = None  # The name of the user's sample.
    piece: int = 0  # Which piece of a sound it is, for a model that streams.

    @property
    def has_negative_integers(self) -> bool:
        return any(value.dtype.kind == "i" and value.itemsize > 1 and (value < 0).any() for value in self.feed.values())

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in self.feed.items()}

    def describe(self) -> str:
        return ", ".join(f"{name}={shape}" for name, shape in self.shapes.items())


@dataclass(frozen=True)
class Effort:
    further_sizes: int = 2
    random_runs: int = randomness.RUNS
    seconds: float = float("inf")  # If the first run takes longer, one further size is all that follows.
    is_single: bool = False  # If set, make only one trial for each sample of data.
    is_larger: bool = False  # The sizes are a multiple of the first that the reference takes.


def make_trials(
    reference: Runnable, options: InputOptions, notes: list[str], effort: Effort | None = None
) -> list[Trial]:
    """Return trials that are all in memory at once, so a large folder gives only some of its files."""
    return trials_on(reference, spread(samples_of(options, reference.inputs), MOST_HELD_FILES), notes, effort)


def trials_on(
    reference: Runnable, samples: Sequence[Sample], notes: list[str], effort: Effort | None = None
) -> list[Trial]:
    """Run the reference at the first size that it really takes, at others, on negative values, and with flags on."""
    effort = effort or Effort()
    trials = [trial for sample in samples for trial in _trials_on(reference, sample, notes, effort)]
    notes[:] = dict.fromkeys(notes)
    if reference.is_stateful:
        keeps_all = effort.is_single or len(samples) > 1 or any(trial.piece for trial in trials)
        trials = _as_calls_in_a_row(reference, trials, keeps_all)
    return [_with_random_runs(reference, trial, effort.random_runs) for trial in trials]


def _trials_on(reference: Runnable, sample: Sample, notes: list[str], effort: Effort) -> list[Trial]:
    feeds = FeedMaker(reference.inputs, sample.options)
    maker = _TrialMaker(reference, feeds, notes)
    started = time.monotonic()
    base, first = maker.first()
    if effort.is_larger:
        base, first = maker.larger(base)
    trials = [first]
    if reference.is_stateful and (count := min(feeds.pieces(base), _MOST_PIECES)) > 1:
        trials += [replace(first, feed=feeds.make(base, piece=piece), piece=piece) for piece in range(1, count)]
        notes.append(f"the model keeps state, so it was fed the first {count} such pieces of a sound in a row")
    if not effort.is_single and time.monotonic() - started < effort.seconds:
        trials += maker.further(base, first, effort.further_sizes) or maker.signed(base)
        trials += [*maker.flagged(trials[-1]), *maker.masked(base, first)]
    elif not effort.is_single:
        trials += maker.further(base, first, min(effort.further_sizes, 1))
    trials = [
        replace(
            trial, overflowing=_overflowing(reference, trial), has_chosen_sizes=feeds.chooses_sizes, file=sample.name
        )
        for trial in trials
    ]
    if trials[0].overflowing:
        notes.append("the reference casts values that do not fit, which is undefined: give --range or --data")
    return trials


class _TrialMaker:
    def __init__(self, reference: Runnable, feeds: FeedMaker, notes: list[str]) -> None:
        self._reference = reference
        self._feeds = feeds
        self._notes = notes
        self._tried: list[dict[str, tuple[int, ...]]] = []
        self._refusal = ""
        self._undefined_at_first: set[str] = set()  # Outputs that have NaN or Inf on positive values too.

    def _run(self, feed: Feed) -> Trial | None:
        try:
            return Trial(feed, dict(zip(self._reference.outputs, self._reference.run(feed), strict=True)))
        except Exception as error:  # Each engine refuses an input with its own kind of error.
            self._refusal = summary(error)
            return None

    def _is_worth_trying(self, sizing: Sizing) -> bool:
        shapes = self._feeds.shapes(sizing)
        if shapes in self._tried or (self._tried and not self._can_run(sizing)):
            return False
        self._tried.append(shapes)
        return True

    def _can_run(self, sizing: Sizing) -> bool:
        """The system would end a process that takes too much memory, so this is decided without a run."""
        if not self._feeds.chooses_sizes:
            return True
        sizes = self._inner_sizes(sizing) if self._elements(sizing) <= _MOST_CHOSEN_ELEMENTS else None
        return sizes is not None and max(sizes, default=0) <= _MOST_INNER_ELEMENTS

    def _can_trace(self, sizing: Sizing) -> bool:
        sizes = self._inner_sizes(sizing) if self._elements(sizing) <= _MOST_SEARCHED_ELEMENTS else None
        return sizes is not None and sum(sizes) <= _MOST_TRACED_ELEMENTS

    def _inner_sizes(self, sizing: Sizing) -> list[int] | None:
        is_costly = self._elements(sizing) >= _FEWEST_COSTLY_ELEMENTS
        return self._reference.inner_sizes(self._feeds.make(sizing)) if is_costly else []

    def _inner_values(self, feed: Feed) -> list[Array]:
        try:
            return [item.value for item in self._reference.trace(feed).values if item.value is not None]
        except Exception:  # Not every engine can show the inside of every model.
            return []

    def _elements(self, sizing: Sizing) -> int:
        return max(map(math.prod, self._feeds.shapes(sizing).values()), default=0)

    def _described(self, sizing: Sizing) -> str:
        return ", ".join(f"{name}={list(shape)}" for name, shape in self._feeds.shapes(sizing).items())

    def first(self) -> tuple[Sizing, Trial]:
        """Return the first size at which no tensor is empty. If there is none, return the one with the fewest."""
        refusals = []
        has_run = False
        found: list[tuple[int, Sizing, Trial]] = []
        for sizing in base_sizings(self._reference):
            if not self._is_worth_trying(sizing) or (has_run and not self._can_trace(sizing)):
                continue
            trial = self._on_plain_values(sizing)
            has_run |= trial is not None
            if trial is None:
                refusals.append(f"the reference cannot run on {self._described(sizing)}: {self._refusal}")
            elif not any(value.size for value in trial.expected.values()):
                refusals.insert(0, "the reference's outputs are empty for these inputs, so there is nothing to compare")
            else:
                found.append((self._empty_tensors(sizing, trial), sizing, trial))
                if not found[-1][0]:
                    break
        if not found:
            raise NoUsableInput(refusals[0])
        _, sizing, trial = min(found, key=lambda item: item[0])
        self._tried = [self._feeds.shapes(sizing)]
        self._undefined_at_first = _undefined(trial)
        self._notes += self._feeds.notes_on(sizing)
        return sizing, trial

    def _empty_tensors(self, sizing: Sizing, trial: Trial) -> int:
        """Count empty tensors. TensorFlow accepts a window larger than its input, but no user feeds such a size."""
        inner = self._inner_values(trial.feed) if self._feeds.chooses_sizes and self._can_trace(sizing) else []
        return sum(not value.size for value in (*trial.expected.values(), *inner))

    def larger(self, base: Sizing) -> tuple[Sizing, Trial]:
        for factor in (4, 2):
            sizing = base.times(factor, factor, factor)
            if self._is_worth_trying(sizing) and (trial := self._on_plain_values(sizing)):
                return sizing, trial
        raise NoUsableInput(f"the reference takes nothing larger than {self._described(base)}")

    def further(self, base: Sizing, first: Trial, count: int) -> list[Trial]:
        """Try the first `count` further sizes, and the others until one is taken."""
        if not count or not self._feeds.chooses_sizes:
            return []
        trials: list[Trial] = []
        for index, sizing in enumerate(further_sizings(base)):
            growth = self._elements(sizing) / max(self._elements(base), 1)
            is_too_large = (
                growth > 2 and growth * sum(value.size for value in first.expected.values()) > _MOST_JUDGED_ELEMENTS
            )
            if (index >= count and trials) or is_too_large or not self._is_worth_trying(sizing):
                continue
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
        spoilt = _overflowing(self._reference, trial) | (_undefined(trial) - self._undefined_at_first)
        if not spoilt:
            return trial
        self._notes.append(
            "not tried on negative values, for which the reference gives NaN or Inf, or overflows an integer"
        )
        return None

    def masked(self, sizing: Sizing, base: Trial) -> list[Trial]:
        """Try float inputs as masks. One such as `scores + (1 - mask) * -1e9` hides everything unless it is 0 or 1."""
        candidates = self._feeds.possible_masks if self._feeds.possible_masks and self._can_trace(sizing) else []
        if not candidates or not any(is_huge(value).any() for value in self._inner_values(base.feed)):
            return []
        trials: list[Trial] = []
        for name in candidates:
            feed = base.feed | {name: (base.feed[name] < 0.7).astype(base.feed[name].dtype)}
            if any(value.dtype.kind == "f" and is_masked(value).any() for value in self._inner_values(feed)):
                trials += filter(None, [self._run(feed)])
                self._notes.append(f"also tried with {name} as a mask of zeros and ones")
        return trials

    def flagged(self, base: Trial) -> list[Trial]:
        trials = []
        for name in self._feeds.free_flags:
            value = not base.feed.get(name, False)
            trial = self._run(base.feed | {name: np.array(value)})
            trials += [trial] if trial else []
            self._notes.append(f"{'also' if trial else 'not'} tried with {name}={str(value).lower()}")
        return trials


def _undefined(trial: Trial) -> set[str]:
    return {name for name, value in trial.expected.items() if value.dtype.kind == "f" and not np.isfinite(value).all()}


def _overflowing(reference: Runnable, trial: Trial) -> frozenset[str]:
    """Return the outputs that may come from a float cast to an integer that cannot hold it. Engines differ on those."""
    suspects = frozenset(name for name, traits in reference.traits.items() if traits.narrows)
    if not suspects:
        return suspects
    traced = reference.trace(trial.feed).values
    values = {item.tensor: item.value for item in traced}
    for item in traced:
        source = values.get(item.reads[0]) if item.op_type == "Cast" else None
        if source is not None and item.value is not None and source.dtype.kind == "f" and item.value.dtype.kind in "iu":
            limits = np.iinfo(item.value.dtype)
            if ((source <= limits.min - 1) | (source >= limits.max + 1)).any():
                return suspects
    return frozenset()


def _as_calls_in_a_row(reference: Runnable, trials: list[Trial], keeps_all: bool) -> list[Trial]:
    """Rerun the trials in a row, since state shows only from the second call. It may fit only one batch or size."""

    def in_a_row(chosen: list[Trial]) -> list[Trial]:
        calls = reference.run_calls([trial.feed for trial in chosen])
        return [
            replace(trial, expected=dict(zip(reference.outputs, results, strict=True)))
            for trial, results in zip(chosen, calls, strict=True)
        ]

    if keeps_all:
        return in_a_row(trials)
    alike = [trial for trial in trials if trial.shapes == trials[0].shapes]
    alike = [alike[index % len(alike)] for index in range(max(len(alike), _CALLS))]
    for other in (trial for trial in trials if trial.shapes != trials[0].shapes):
        with suppress(Exception):  # Each engine refuses an input with its own kind of error.
            return in_a_row([*alike, other])
    return in_a_row(alike)


def _with_random_runs(reference: Runnable, trial: Trial, count: int) -> Trial:
    """Add repeated runs of the outputs that vary. Only running tells, as a random op may be on a branch not taken."""
    suspects = [name for name, traits in reference.traits.items() if traits.is_random]
    if not suspects:
        return trial

    def varying_outputs(count: int) -> dict[str, Array]:
        calls = [dict(zip(reference.outputs, item, strict=True)) for item in reference.run_calls([trial.feed] * count)]
        stacks = {name: np.stack([call[name] for call in calls]) for name in suspects}
        return {name: stack for name, stack in stacks.items() if randomness.varies(stack)}

    is_large = randomness.is_large(*trial.feed.values(), *(trial.expected[name] for name in suspects))
    return replace(trial, random_runs=varying_outputs(2 if is_large else count))
