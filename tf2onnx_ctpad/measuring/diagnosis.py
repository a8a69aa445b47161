"""Explaining a difference once the verdict is in."""

from __future__ import annotations

from dataclasses import replace

from tf2onnx_ctpad.measuring.blame import Blame, find_blame
from tf2onnx_ctpad.measuring.comparison import Difference
from tf2onnx_ctpad.measuring.judge import Judge
from tf2onnx_ctpad.measuring.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.measuring.trials import Trial
from tf2onnx_ctpad.runtime.runnable import Runnable

_QUANTIZED_NOISE = 0.02  # a few steps of 8 bits: engines round differently


def passes_without_optimiser(judge: Judge, trials: list[Trial]) -> bool:
    settings = replace(judge.settings, optimise=False)
    plain = replace(judge, model=onnx_runnable(judge.loaded, settings), settings=settings)
    return all(difference.passed for difference in plain.differences(trials))


def blame_for(failure: Difference, judge: Judge, reference: Runnable, trials: list[Trial]) -> Blame:
    trial = trials[failure.trial]
    traits = judge.traits(failure.output)
    noise = judge.tolerance.relative(trial.expected[failure.output], traits.float16_layers)
    if traits.is_quantized:
        noise = _QUANTIZED_NOISE
    ours, theirs = judge.model.trace(trial.feed), reference.trace(trial.feed)
    if failure.is_small_channel:  # a channel's own error is larger, since its values may come from cancelling
        return find_blame(ours, theirs, failure.output, 20 * noise, by_channel=True)
    return find_blame(ours, theirs, failure.output, noise)
