"""Inputs together with the reference's outputs for them.

Dynamic axes get the first size from 32 up that the source takes with no empty tensor inside, then a larger one with
twice the batch, and odd ones. Floats get 0 to 1, then both signs, and raw pixels if an output stays constant. A mask
also gets zeros and ones, and a flag both values. No input is used that overflows a cast to 8 or 16 bits.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, OutputTraits, Runnable
from tf2onnx_ctpad.validate import randomness
from tf2onnx_ctpad.validate.comparison import is_huge, is_masked
from tf2onnx_ctpad.validate.constancy import is_constant
from tf2onnx_ctpad.validate.inputs import FeedMaker, InputOptions
from tf2onnx_ctpad.validate.run_costs import RunCosts, elements_of
from tf2onnx_ctpad.validate.samples import Sample, samples_of, spread
from tf2onnx_ctpad.validate.sizings import Sizing, base_sizings, further_sizings
from tf2onnx_ctpad.validate.tracing import inner_values

_MOST_CHOSEN_ELEMENTS = 1 << 23  # This limits one input, once a smaller one has been tried.
_MOST_SEARCHED_ELEMENTS = 1 << 20  # This limits one input, once a smaller one has given outputs.
_SEARCH_SECONDS = 30  # After this long, a size that has given outputs will do.
_MOST_JUDGED_ELEMENTS = 1 << 24  # This limits the outputs, where a smaller second size can be tried.
_SELECTING = ("NonZero", "Compress", "Where", "WHERE", "NonMaxSuppression")
_RAW_RANGES = ((0, 255), (-1000, 1000))  # Pixels as they are stored, and such values as a CT scan's.
_CALLS = 4
_MOST_HELD = 32  # files, or pieces of them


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
    most_pieces: int = 0  # If given, only so many further pieces of each file are fed.
    is_larger: bool = False  # The sizes are a multiple of the first that the reference takes.


def make_trials(
    reference: Runnable, options: InputOptions, notes: list[str], effort: Effort | None = None
) -> list[Trial]:
    """Return trials that are all in memory at once, so large data gives only some of its files and their pieces."""
    samples = samples_of(options, reference.inputs)
    samples = [samples[index] for index in spread(len(samples), _MOST_HELD)] if samples[0].is_found else samples
    effort = replace(effort or Effort(), most_pieces=max(_MOST_HELD // len(samples), 1))
    return [trial for series in series_on(reference, samples, notes, effort) for trial in series]


def series_on(
    reference: Runnable, samples: Sequence[Sample], notes: list[str], effort: Effort | None = None
) -> Iterator[list[Trial]]:
    """Yield trials in groups that must be judged together: all calls of a model with state, or else one piece's."""
    effort = effort or Effort()
    groups: Iterable[list[Trial]] = (
        group for sample in samples for group in _pieces_of(reference, sample, notes, effort)
    )
    if reference.is_stateful:
        found = list(groups)
        groups = [_as_calls_in_a_row(reference, list(itertools.chain(*found)), effort.is_single or len(found) > 1)]
    # A `map` keeps no earlier group alive while the next is made.
    return map(lambda group: [_with_random_runs(reference, trial, effort.random_runs) for trial in group], groups)  # noqa: C417


def _pieces_of(reference: Runnable, sample: Sample, notes: list[str], effort: Effort) -> Iterator[list[Trial]]:
    feeds = FeedMaker(reference.inputs, sample.options)
    maker = _TrialMaker(reference, feeds, notes)

    def finished(trials: list[Trial]) -> list[Trial]:
        trials = [replace(trial, has_chosen_sizes=feeds.chooses_sizes, file=sample.name) for trial in trials]
        trials = [replace(trial, overflowing=_overflowing(reference, trial)) for trial in trials]
        if trials[0].overflowing:
            notes.append("the reference casts values that do not fit, which is undefined: give --range or --data")
        notes[:] = dict.fromkeys(notes)
        return trials

    yield finished(maker.variations(effort))
    count = feeds.pieces(maker.base) - 1
    for piece in spread(count, effort.most_pieces or count):
        yield finished([maker.on_piece(piece + 1)])


class _TrialMaker:
    def __init__(self, reference: Runnable, feeds: FeedMaker, notes: list[str]) -> None:
        self._reference = reference
        self._feeds = feeds
        self._notes = notes
        self._tried: list[dict[str, tuple[int, ...]]] = []
        self._refusal = ""
        self._costs = RunCosts(reference.inspector)
        self._undefined_at_first: set[str] = set()  # Outputs that have NaN or Inf on positive values too.
        self.base = Sizing(1, 1, 1)  # It becomes the first size that the reference takes.

    def variations(self, effort: Effort) -> list[Trial]:
        """Run at the first size that the reference really takes, at others, on negative values, and with flags on."""
        started = time.monotonic()
        self.base, first = self.first()
        if effort.is_larger:
            self.base, first = self.larger(self.base)
        trials = [first]
        if effort.is_single or (self._reference.is_stateful and self._feeds.pieces(self.base) > 1):
            return trials
        if time.monotonic() - started < effort.seconds:
            trials += self.further(self.base, first, effort.further_sizes) or self.signed(self.base)
            trials += [*self.flagged(trials[-1]), *self.masked(first)]
        else:
            trials += self.further(self.base, first, min(effort.further_sizes, 1))
        return [*trials, *self.on_raw_values(trials), *self.with_default_flags(first)]

    def on_piece(self, piece: int) -> Trial:
        feed = self._feeds.make(replace(self.base, piece=piece))
        trial = Trial(feed, {}) if self._reference.is_stateful else self._run(feed)  # The calls are then run in a row.
        if trial is None:
            raise NoUsableInput(f"the reference cannot run on piece {piece + 1}: {self._refusal}")
        return trial

    def _run(self, feed: Feed) -> Trial | None:
        started = time.monotonic()
        padded = self._reference.as_offline(feed) if self._reference.as_offline else feed
        if not self._feeds.chooses_sizes and (names := [name for name in feed if padded[name].size > feed[name].size]):
            self._notes.append(
                f"zeros were added to bring {names[0]} to {list(padded[names[0]].shape)}, a length at which a stream "
                "equals the offline model. At the recording's own length, all of the offline output can be another"
            )
        feed = padded
        try:
            return Trial(feed, dict(zip(self._reference.outputs, self._reference.run(feed), strict=True)))
        except Exception as error:  # Each engine refuses an input with its own kind of error.
            self._refusal = summary(error)
            self._costs.note_refusal(feed, time.monotonic() - started)
            return None

    def _is_worth_trying(self, sizing: Sizing) -> bool:
        shapes = self._feeds.shapes(sizing)
        if shapes in self._tried or (self._tried and not self._can_run(sizing)):
            return False
        self._tried.append(shapes)
        return True

    def _can_run(self, sizing: Sizing) -> bool:
        if not self._feeds.chooses_sizes:
            return True
        return self._elements(sizing) <= _MOST_CHOSEN_ELEMENTS and self._costs.is_affordable(self._feeds.make(sizing))

    def _has_inner_value(self, feed: Feed, condition: Callable[[Array], bool]) -> bool:
        try:
            return any(condition(value) for _, value in inner_values(self._reference.inspector, feed))
        except Exception:  # Not every engine can show the inside of every model.
            return False

    def _elements(self, sizing: Sizing) -> int:
        return max(map(math.prod, self._feeds.shapes(sizing).values()), default=0)

    def _described(self, sizing: Sizing) -> str:
        return ", ".join(f"{name}={list(shape)}" for name, shape in self._feeds.shapes(sizing).items())

    def first(self) -> tuple[Sizing, Trial]:
        """Return the first size at which no tensor is empty. If there is none, return the one with the fewest."""
        refusals = []
        has_run = False
        found: list[tuple[int, Sizing, Trial]] = []
        deadline = time.monotonic() + _SEARCH_SECONDS
        for sizing in base_sizings(self._reference):
            if found and time.monotonic() > deadline:
                break
            if (has_run and self._elements(sizing) > _MOST_SEARCHED_ELEMENTS) or not self._is_worth_trying(sizing):
                continue
            trial = self._on_plain_values(sizing)
            has_run |= trial is not None
            empty = self._empty_tensors(trial) if trial else 0
            if trial is None:
                refusals.append(f"the reference cannot run on {self._described(sizing)}: {self._refusal}")
            elif not any(value.size for value in trial.expected.values()):
                refusals.insert(0, "the reference's outputs are empty for these inputs, so there is nothing to compare")
            else:
                found.append((empty, sizing, trial))
                if not empty:
                    break
        if not found:
            raise NoUsableInput(refusals[0])
        _, sizing, trial = min(found, key=lambda item: item[0])
        self._tried = [self._feeds.shapes(sizing)]
        self._undefined_at_first = _undefined(trial)
        self._notes += self._feeds.notes_on(sizing)
        return sizing, trial

    def _empty_tensors(self, trial: Trial) -> int:
        """Count empty tensors. TensorFlow accepts a window larger than its input, but no user feeds such a size."""
        sizes = self._costs.measure(trial.feed) if self._feeds.chooses_sizes else {}
        empty = {name for name, size in sizes.items() if not size}
        selected: set[str] = set()  # A selection by values can be empty at any size.
        for item in self._reference.inspector.ops(trial.feed).values if empty else ():
            if item.tensor in empty and (item.op_type in _SELECTING or not selected.isdisjoint(item.reads)):
                selected.add(item.tensor)
        return len(empty - selected) + sum(not value.size for value in trial.expected.values())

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
            if trial and any(value.size for value in trial.expected.values()):
                trials.append(trial)
            elif not trial:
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

    def masked(self, base: Trial) -> list[Trial]:
        """Try float inputs as masks. One such as `scores + (1 - mask) * -1e9` hides everything unless it is 0 or 1."""
        candidates = self._feeds.possible_masks if elements_of(base.feed) <= _MOST_SEARCHED_ELEMENTS else []
        if not candidates or not self._has_inner_value(base.feed, lambda value: bool(is_huge(value).any())):
            return []
        trials: list[Trial] = []
        for name in candidates:
            feed = base.feed | {name: (base.feed[name] < 0.7).astype(base.feed[name].dtype)}
            if self._has_inner_value(feed, lambda value: value.dtype.kind == "f" and bool(is_masked(value).any())):
                trials += filter(None, [self._run(feed)])
                self._notes.append(f"also tried with {name} as a mask of zeros and ones")
        return trials

    def on_raw_values(self, trials: Sequence[Trial]) -> list[Trial]:
        """Try larger values if an output is constant. A model that scales its own input sees only black in 0 to 1."""
        base, names = trials[0], self._feeds.free_signals
        flat = [name for name in self._reference.outputs if names and is_constant_in(trials, name, self._reference)]
        for low, high in _RAW_RANGES if flat else ():
            scaled = {name: (base.feed[name] * (high - low) + low).astype(base.feed[name].dtype) for name in names}
            trial = self._run(base.feed | scaled)
            if trial is None or _overflowing(self._reference, trial) or _undefined(trial) - self._undefined_at_first:
                continue
            if not all(is_constant_in([*trials, trial], name, self._reference) for name in flat):
                self._notes.append(f"also tried with values from {low} to {high}, since smaller ones gave a constant")
                return [trial]
        return []

    def flagged(self, base: Trial) -> list[Trial]:
        trials = []
        for name in self._feeds.free_flags:
            trial = self._run(base.feed | {name: np.array(True)})
            trials += [trial] if trial else []
            self._notes.append(f"{'also' if trial else 'not'} tried with {name}=true")
        return trials

    def with_default_flags(self, base: Trial) -> list[Trial]:
        """A flag such as `training` is fed as false, though its default may be true. Most callers leave it out."""
        defaults = {item.name for item in self._reference.inputs if item.optional} & {*self._feeds.free_flags}
        trial = defaults and self._run({name: value for name, value in base.feed.items() if name not in defaults})
        return [trial] if trial else []


def is_constant_in(trials: Sequence[Trial], output: str, reference: Runnable) -> bool:
    """Return whether an output that should depend on the inputs' values has not shown that it does."""
    traits = reference.traits.get(output, OutputTraits())
    return traits.is_from_values and is_constant([trial.expected[output] for trial in trials], traits)


def _undefined(trial: Trial) -> set[str]:
    return {name for name, value in trial.expected.items() if value.dtype.kind == "f" and not _is_finite(value)}


def _is_finite(values: Array) -> bool:
    return not values.size or bool(np.isfinite([values.min(), values.max()]).all())


def _overflowing(reference: Runnable, trial: Trial) -> frozenset[str]:
    """Return the outputs that may come from a float cast to an integer that cannot hold it. Engines differ on those."""
    suspects = frozenset(name for name, traits in reference.traits.items() if traits.narrows)
    if not suspects:
        return suspects
    inspector = reference.inspector
    casts = [item for item in inspector.ops(trial.feed).values if item.op_type == "Cast"]
    names = [name for item in casts for name in (item.reads[0], item.tensor)]
    limits: dict[str, tuple[float, float]] = {}
    integers = {}
    for name, value in inner_values(inspector, trial.feed, names):
        if value.dtype.kind == "f":
            limits[name] = np.nanmin(value, initial=0), np.nanmax(value, initial=0)
        elif value.dtype.kind in "iu":
            integers[name] = np.iinfo(value.dtype)
    narrowing = [item for item in casts if item.reads[0] in limits and item.tensor in integers]
    pairs = [(limits[item.reads[0]], integers[item.tensor]) for item in narrowing]
    return suspects if any(low <= kind.min - 1 or high >= kind.max + 1 for (low, high), kind in pairs) else frozenset()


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
        for name in suspects:
            if any(call[name].shape != trial.expected[name].shape for call in calls):
                raise CtpadError(
                    f"the size of the reference's output {name!r} is random, so no two runs can be compared"
                )
        stacks = {name: np.stack([call[name] for call in calls]) for name in suspects}
        return {name: stack for name, stack in stacks.items() if randomness.varies(stack)}

    is_large = randomness.is_large(*trial.feed.values(), *(trial.expected[name] for name in suspects))
    return replace(trial, random_runs=varying_outputs(2 if is_large else count))
