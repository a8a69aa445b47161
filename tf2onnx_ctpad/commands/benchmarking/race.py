"""Timing candidates against each other, and deciding whether one has won."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tf2onnx_ctpad.commands.benchmarking.candidates import AS_IT_IS, Candidate, label
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel, Launch
from tf2onnx_ctpad.runtime.option_problems import option_problems
from tf2onnx_ctpad.runtime.options import FUSED_BIAS, Options, RefusedOption, is_on
from tf2onnx_ctpad.runtime.runnable import Feed
from tf2onnx_ctpad.runtime.timing import Timing, interleaved

_FINALISTS = 4
# It is given a candidate, opened as it will be timed. It returns whether the outputs agree, and their largest error.
Compare = Callable[[Candidate, BoundModel], tuple[bool, float | None]]


@dataclass(frozen=True)
class Result:
    variant: str
    options: dict[str, str] = field(default_factory=dict)
    skipped: str | None = None
    agrees: bool | None = None
    max_error: float | None = None
    timing_ms: Timing | None = None
    alternating_ms: Timing | None = None  # for each run, when the size changes every time

    @property
    def label(self) -> str:
        return label(self.variant, self.options)


@dataclass(frozen=True)
class Race:
    settings: sessions.SessionSettings  # to which each candidate adds its options
    feed: Feed
    compare: Compare
    runs: int
    other_feed: Feed | None = None  # at another size
    progress: Progress = quietly
    timing_seconds: float = math.inf  # after which a heat starts no further round

    def run(self, heats: Sequence[Sequence[Candidate]], seconds: float = math.inf) -> Iterator[list[Result]]:
        """Yield all results so far after each heat, and again after a final between the fastest of all heats.

        No further heat starts once `seconds` have passed.
        """
        deadline = time.monotonic() + seconds
        results: dict[str, Result] = {}
        for heat in heats:
            if results and time.monotonic() > deadline:
                late = (Result(item.variant, dict(item.options), "the time ran out") for item in heat)
                results |= {result.label: result for result in late}
            else:
                results |= self._heat(heat)
            yield list(results.values())
        candidates = {label(item.variant, item.options): item for heat in heats for item in heat}
        finalists = [result.label for result in ranked(list(results.values()))[:_FINALISTS]]
        if len({tuple(results[name].options) for name in finalists}) > 1:
            self.progress("Timing the fastest against each other")
            launches = {name: self._launch(self._open(candidates[name]), self.feed) for name in finalists}
            for name, timing in interleaved(launches, self.runs).items():
                results[name] = replace(results[name], timing_ms=timing)
            yield list(results.values())

    def _heat(self, heat: Sequence[Candidate]) -> dict[str, Result]:
        results = {}
        launches = {}
        for candidate in heat:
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
                if isinstance(error, RefusedOption) and not candidate.options:  # It is one of the user's own.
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
        if candidate.variant != AS_IT_IS and uses_kernel(model.model):  # Without the library, this is `crop` again.
            availability.usable_kernel(settings.provider, may_build=False)
        if settings.provider == "cuda" and is_on(settings.options, FUSED_BIAS):
            for problem in option_problems(ModelEditor(model.model).root, {FUSED_BIAS: "1"}, has_kernel_library=True):
                raise CtpadError(problem.message)
        opened = BoundModel(model, settings)
        if opened.graph_problem:
            raise CtpadError(f"it cannot run as a CUDA graph: {opened.graph_problem}")
        return opened

    @staticmethod
    def _launch(model: BoundModel, feed: Feed) -> Launch:
        """Run it once, so that a candidate that fails does so before the timing."""
        with sessions.running():
            launch = model.prepare(feed)
            launch()
        return launch

    def _alternating(self, launches: dict[str, list[Launch]]) -> dict[str, Timing]:
        """On CUDA, ConvTranspose makes a new plan at each change of size, also back to one that it has seen."""

        def in_turn(pair: list[Launch]) -> Callable[[], object]:
            return lambda: [launch() for launch in pair]

        pairs = interleaved({name: in_turn(pair) for name, pair in launches.items()}, -(-self.runs // 2), warm_up=1)
        return {
            name: Timing(pair.median / 2, pair.low / 2, pair.high / 2, pair.runs * 2) for name, pair in pairs.items()
        }


def with_options(settings: sessions.SessionSettings, options: Options) -> sessions.SessionSettings:
    return replace(settings, options={**settings.options, **options})


def ranked(results: Sequence[Result]) -> list[Result]:
    """Return the results whose outputs agree, from the lowest median to the highest."""
    timed = [(result.timing_ms.median, result) for result in results if result.agrees and result.timing_ms]
    return [result for _, result in sorted(timed, key=lambda pair: pair[0])]


def leaders(results: Sequence[Result]) -> list[Result]:
    """Return the fastest result, and each one whose middle half overlaps its own. Only a single leader has won."""
    order = ranked(results)
    best = order[0].timing_ms if order else None
    if best and best.runs < 2:  # One run has no range.
        return order
    return [result for result in order if best and result.timing_ms and result.timing_ms.low <= best.high]
