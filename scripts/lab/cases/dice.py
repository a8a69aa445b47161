"""Seeded choices, for the generators of random graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from lab.cases.layer_space import Array

T = TypeVar("T")


class Dice:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def below(self, limit: int) -> int:
        return int(self.random.integers(limit))

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def pick(self, *options: T) -> T:
        return options[self.below(len(options))]

    def several(self, count: int, *options: T) -> list[T]:
        return [self.pick(*options) for _ in range(count)]

    def axis(self, x: Any) -> int:
        """In either spelling."""
        return self.below(2 * len(x.shape)) - len(x.shape)

    def array(self, shape: Sequence[int]) -> Array:
        return np.asarray(self.random.uniform(-1, 1, tuple(shape)), np.float32)

    def weights(self, shape: Sequence[int]) -> Array:
        """Scaled so that values keep their size from layer to layer."""
        return self.array(shape) * np.float32(2 / math.sqrt(math.prod(shape[:-1])))
