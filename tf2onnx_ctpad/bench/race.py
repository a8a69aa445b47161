"""Timing candidates against each other, and deciding whether one is clearly the fastest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tf2onnx_ctpad.bench.candidates import AS_IT_IS, Candidate, label
from tf2onnx_ctpad.common.options import CHANNELS_LAST, FUSED_BIAS, Options, RefusedOption, is_on
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.errors import CtpadError, LayerError
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.passes.lower.faults import faults_under, find_faults
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel, Launch
from tf2onnx_ctpad.runtime.option_problems import option_problems
from tf2onnx_ctpad.runtime.runnable import Feed
from tf2onnx_ctpad.runtime.timing import Timing, interleaved
from tf2onnx_ctpad.targets import Feature

_FINALISTS = 4
# This takes a candidate, opened as it will be timed, and returns whether its outputs agree and their largest error.
Compare = Callable[[Candidate, BoundModel], tuple[bool, float | None]]


@dataclass(frozen=True)
class Result:
    variant: str
    options: dict[str, str] = field(default_factory=dict)
    skipped: str | None = None
    agrees: bool | None = None
    max_error: float | None = None
    timing_ms: Timing | None = None
    alternating_ms: Timing | None = None  # The time of a run when the input size changes every time.
    nodes: int | None = None
    layers_off_gpu: int | None = None  # Counted by `audit`'s rules.
    layers_fallen_back: int = 0  # Layers that got `crop` instead.
    same_as: str | None = None  # An earlier variant that is the same file, and was timed in its place.

    @property
    def label(self) -> str:
        return label(self.variant, self.options)


@dataclass(frozen=True)
class Race:
    settings: sessions.SessionSettings  # Each candidate adds its options to these.
    feed: Feed
    compare: Compare
    runs: int
    other_feed: Feed | None = None  # Inputs of another size.
    progress: Progress = quietly
    timing_seconds: float = math.inf  # After this long, a group starts no further round.

    def run(self, groups: Sequence[Sequence[Candidate]], seconds: float = math.inf) -> Iterator[list[Result]]:
        """Yield all results so far after each group, and again after timing the fastest of all groups together.

        No further group starts once `seconds` have passed.
        """
        deadline = time.monotonic() + seconds
        results: dict[str, Result] = {}
        for group in groups:
            if results and time.monotonic() > deadline:
                late = (Result(item.variant, dict(item.options), "the time ran out") for item in group)
                results |= {result.label: result for result in late}
            else:
                results |= self._time_group(group)
            yield list(results.values())
        candidates = {label(item.variant, item.options): item for group in groups for item in group}
        finalists = [result.label for result in ranked(list(results.values()))[:_FINALISTS]]
        if len({tuple(results[name].options.items()) for name in finalists}) > 1:
            self.progress("Timing the fastest against each other")
            launches = {name: self._launch(self._open(candidates[name]), self.feed) for name in finalists}
            for name, timing in interleaved(launches, self.runs).items():
                results[name] = replace(results[name], timing_ms=timing)
            yield list(results.values())

    def _time_group(self, group: Sequence[Candidate]) -> dict[str, Result]:
        results = {}
        launches = {}
        for candidate in group:
            result = Result(candidate.variant, dict(candidate.options))
            self.progress(f"Checking {result.label}")
            try:
                model = self._open(candidate)
                agrees, error = self.compare(candidate, model)
                model.reset()
                feeds = [self.feed, *([self.other_feed] if self.other_feed else [])]
                launches[result.label] = [self._launch(model, feed) for feed in feeds]
                results[result.label] = replace(result, agrees=agrees, max_error=error)
            except CtpadError as error:
                if isinstance(error, RefusedOption) and not candidate.options:  # The user gave that option.
                    raise
                results[result.label] = replace(result, skipped=str(error))
        self.progress("Timing")
        timings = interleaved({name: each[0] for name, each in launches.items()}, self.runs, self.timing_seconds)
        alternating = self._alternating(launches) if self.other_feed else {}
        return {
            name: replace(result, timing_ms=timings.get(name), alternating_ms=alternating.get(name))
            for name, result in results.items()
        }

    def _open(self, candidate: Candidate) -> BoundModel:
        settings = with_options(self.settings, candidate.options)
        model = candidate.model
        if candidate.variant != AS_IT_IS and uses_kernel(model.proto):  # Without the library, this is `crop` again.
            availability.usable_kernel(settings.provider, may_build=False)
        if settings.provider == "cuda" and is_on(settings.options, FUSED_BIAS):
            for problem in option_problems(graph_of(model.proto), settings.options, has_kernel_library=True):
                raise CtpadError(problem.message)
        if settings.provider == "cuda" and is_on(settings.options, CHANNELS_LAST):
            for scope, node, fault in find_faults(graph_of(model.proto), faults_under(Feature.CHANNELS_LAST)):
                raise LayerError(scope.name_of(node), fault.message)
        opened = BoundModel(model, settings)
        if opened.graph_problem:
            raise CtpadError(f"it cannot run as a CUDA graph: {opened.graph_problem}")
        return opened

    @staticmethod
    def _launch(model: BoundModel, feed: Feed) -> Launch:
        """Prepare a launch and run it once, so that a candidate that fails does so before the timing."""
        with sessions.running():
            launch = model.prepare(feed)
            launch()
        return launch

    def _alternating(self, launches: dict[str, list[Launch]]) -> dict[str, Timing]:
        """Time runs at alternating sizes. CUDA's ConvTranspose plans anew at each change, even to a known size."""

        def in_turn(pair: list[Launch]) -> Callable[[], object]:
            return lambda: [launch() for launch in pair]

        pairs = interleaved({name: in_turn(pair) for name, pair in launches.items()}, -(-self.runs // 2), warm_up=1)
        return {
            name: Timing(pair.median / 2, pair.low / 2, pair.high / 2, pair.runs * 2) for name, pair in pairs.items()
        }


def with_options(settings: sessions.SessionSettings, options: Options) -> sessions.SessionSettings:
    return replace(settings, options={**settings.options, **options})


def ranked(results: Sequence[Result]) -> list[Result]:
    timed = [(result.timing_ms.median, result) for result in results if result.agrees and result.timing_ms]
    return [result for _, result in sorted(timed, key=lambda pair: pair[0])]


def leaders(results: Sequence[Result]) -> list[Result]:
    """Return the fastest result and all whose interquartile range overlaps its own. Only a sole leader has won."""
    order = ranked(results)
    best = order[0].timing_ms if order else None
    if best and best.runs < 2:  # One run has no range.
        return order
    return [result for result in order if best and result.timing_ms and result.timing_ms.low <= best.high]
