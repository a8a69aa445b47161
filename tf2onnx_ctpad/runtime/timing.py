"""Timing several things fairly against each other."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf2onnx_ctpad.errors import require


@dataclass(frozen=True)
class Timing:
    """In milliseconds. Half of the runs lie between `low` and `high`."""

    median: float
    low: float
    high: float
    runs: int


def bound_run(session: Any, feed: Mapping[str, Any], provider: str) -> Callable[[], object]:
    """One run with inputs and outputs left on the device, so that only the model is timed."""
    if any(value.dtype == object for value in feed.values()):  # strings cannot be bound
        return lambda: session.run(None, feed)
    binding = session.io_binding()
    make_value = require("onnxruntime").OrtValue.ortvalue_from_numpy
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, make_value(value, provider, 0))

    def run() -> None:
        for output in session.get_outputs():
            binding.bind_output(output.name, provider)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return run


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float = float("inf"), warm_up: int = 3
) -> dict[str, Timing]:
    """Take turns in a shuffled order, so that drift and each call's effect on the next fall on all alike.

    It stops after the round in which `seconds` run out.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in list(calls.values()) * warm_up:
        call()
    random = np.random.default_rng(0)
    names = list(calls)
    deadline = time.perf_counter() + seconds
    for done in range(rounds):
        if done and time.perf_counter() > deadline:
            break
        for index in random.permutation(len(names)):
            start = time.perf_counter()
            calls[names[index]]()
            samples[names[index]].append((time.perf_counter() - start) * 1e3)
    quartiles = {name: np.percentile(values, [50, 25, 75]).tolist() for name, values in samples.items()}
    return {name: Timing(median, low, high, len(samples[name])) for name, (median, low, high) in quartiles.items()}
