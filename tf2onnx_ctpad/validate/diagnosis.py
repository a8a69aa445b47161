"""Explaining a difference once the verdict is in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tf2onnx_ctpad.errors import summary
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad.validate.blame import Blame, OpError, find_blame
from tf2onnx_ctpad.validate.comparison import Difference
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.judge import Judge
from tf2onnx_ctpad.validate.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.validate.tracing import comparable_traces
from tf2onnx_ctpad.validate.trials import Trial

_QUANTIZED_NOISE = 0.02  # This is a few 8-bit steps, since engines round differently.
_LARGE = 1 << 22  # elements of an output
_CROP_BITS = 18  # A crop has 512 x 512 pixels, or 64 x 64 x 64.


@dataclass(frozen=True)
class Diagnosis:
    passes_without_optimiser: bool | None = None
    culprit: OpError | None = None
    growth: tuple[OpError, ...] = ()
    obstacle: str | None = None  # Why no op could be named.


def diagnose(
    judge: Judge, failure: Difference, differences: Sequence[Difference], unfused: Callable[[], OnnxModel] | None = None
) -> Diagnosis:
    """Find the cause of `failure`. `unfused` rebuilds the model without our passes, so its ops can be told apart."""
    diagnosis = Diagnosis()
    reference = judge.evidence.reference
    if failure.is_random:  # A second statistical test could pass by chance, and so blame the optimiser.
        return Diagnosis(obstacle="the ops behind a random draw cannot be compared one by one")
    try:
        judge, failure = _on_a_crop(judge, failure) or (judge, failure)
        settings = replace(judge.settings, optimise=False)
        plain = replace(judge, model=onnx_runnable(judge.loaded, settings), settings=settings)
        diagnosis = Diagnosis(plain.passes())
        if reference is None:
            return replace(
                diagnosis, obstacle="a bundle holds no inner values: check against the source to find the op"
            )
        if reference.is_stateful and all(item.passed for item in differences if item.trial == 0):
            obstacle = "the first call agrees: the reference keeps state between calls, and the model's differs"
            return replace(diagnosis, obstacle=obstacle)
        if unfused:
            loaded = unfused()
            simpler = replace(judge, loaded=loaded, model=onnx_runnable(loaded, judge.settings))
            judge = judge if simpler.passes() else simpler
        blame = _blame(failure, judge, reference)
    except Exception as error:  # The verdict is in, so this costs only the explanation.
        return replace(diagnosis, obstacle=f"the ops could not be compared: {summary(error)}")
    return replace(diagnosis, culprit=blame.culprit, growth=blame.growth)


def _on_a_crop(judge: Judge, failure: Difference) -> tuple[Judge, Difference] | None:
    """Return the same failure on a crop of a large input, since looking inside takes several times a run's memory."""
    reference, trial = judge.evidence.reference, judge.evidence.trials[failure.trial]
    expected = trial.expected[failure.output]
    if reference is None or reference.is_stateful or expected.size < _LARGE or not failure.worst_index:
        return None
    feed = dict(trial.feed)
    for item in (item for item in reference.inputs if item.name in feed and item.shape):
        value = feed[item.name]
        free = [axis for axis, size in enumerate(item.shape or ()) if axis and size is None]
        side = 2 ** (_CROP_BITS // max(len(free), 1))
        for axis in (axis for axis in free if value.shape[axis] > side):
            share = failure.worst_index[axis] / expected.shape[axis] if expected.ndim == value.ndim else 0.5
            start = min(max(int(share * value.shape[axis]) - side // 2, 0), value.shape[axis] - side)
            feed[item.name] = feed[item.name].take(range(start, start + side), axis)
    with suppress(Exception):  # Each engine refuses a size with its own kind of error.
        cropped = Trial(feed, dict(zip(reference.outputs, reference.run(feed), strict=True)))
        smaller = judge.on(Evidence.of(reference, [cropped]))
        return next(
            (smaller, item) for item in smaller.differences() if item.output == failure.output and not item.passed
        )
    return None


def _blame(failure: Difference, judge: Judge, reference: Runnable) -> Blame:
    trial = judge.evidence.trials[failure.trial]
    traits = judge.traits(failure.output)
    noise = judge.tolerance.relative(trial.expected[failure.output], traits.float16_layers)
    if traits.is_quantized:
        noise = _QUANTIZED_NOISE
    ours, theirs = comparable_traces([judge.model.inspector, reference.inspector], trial.feed)
    if failure.is_small_channel:  # A channel's relative error is larger, since its values may come from cancellation.
        return find_blame(ours, theirs, failure.output, min(20 * noise, 2 * _QUANTIZED_NOISE), by_channel=True)
    return find_blame(ours, theirs, failure.output, noise)
