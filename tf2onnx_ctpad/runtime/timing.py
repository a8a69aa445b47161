"""Timing several things fairly against each other."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Key = TypeVar("Key")


@dataclass(frozen=True)
class Timing:
    """A median and its quartiles, in milliseconds. Half of the runs lie between `low` and `high`."""

    median: float
    low: float
    high: float
    runs: int


def interleaved(
    calls: Mapping[Key, Callable[[], object]], rounds: int, seconds: float = float("inf"), warm_up: int = 3
) -> dict[Key, Timing]:
    """Take turns in a shuffled order, so that drift and each call's effect on the next fall on all alike.

    It stops after the round in which `seconds` run out.
    """
    samples: dict[Key, list[float]] = {name: [] for name in calls}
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
