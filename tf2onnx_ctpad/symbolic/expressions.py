"""Sizes that are known only at run time, as expressions that are equal only if the sizes always are."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class AxisSize:
    tensor: str
    axis: int


@dataclass(frozen=True)
class _Product:
    powers: frozenset[tuple[Hashable, int]]


@dataclass(frozen=True)
class Linear:
    """A constant plus whole multiples of unknowns, or of products of unknowns."""

    constant: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def unknown(key: Hashable) -> Linear:
        return Linear(0, frozenset({(key, 1)}))

    @property
    def value(self) -> int | None:
        return None if self.terms else self.constant

    def times(self, factor: int) -> Linear:
        return Linear(self.constant * factor, frozenset((key, n * factor) for key, n in self.terms if factor))

    def is_multiple_of(self, divisor: int) -> bool:
        return all(number % divisor == 0 for number in (self.constant, *(count for _, count in self.terms)))

    def divided(self, divisor: int) -> Linear:
        return Linear(self.constant // divisor, frozenset((key, count // divisor) for key, count in self.terms))

    def __add__(self, other: Linear) -> Linear:
        total = dict(self.terms)
        for key, count in other.terms:
            total[key] = total.get(key, 0) + count
        return Linear(self.constant + other.constant, frozenset(term for term in total.items() if term[1]))

    def __sub__(self, other: Linear) -> Linear:
        return self + other.times(-1)

    def __mul__(self, other: Linear) -> Linear:
        result = other.times(self.constant) + Linear(0, self.terms).times(other.constant)
        for (left, count), (right, other_count) in itertools.product(self.terms, other.terms):
            result += _term(_factors(left) + _factors(right), count * other_count)
        return result

    def over(self, divisor: Linear) -> Linear | None:
        """The exact quotient, where the divisor is a single term."""
        parts = [(_factors(key), count) for key, count in divisor.terms] or [(Counter(), divisor.constant)]
        factors, count = parts[0]
        if not count or len(parts) > 1 or (divisor.terms and divisor.constant):
            return None
        quotient = sum(
            (_term(_factors(key) - factors, n // count) for key, n in self.terms), Linear(self.constant // count)
        )
        return quotient if quotient * divisor == self else None

    @property
    def is_made_of_sizes(self) -> bool:
        """Then it cannot be the -1 that has a meaning of its own in a Reshape."""
        unknowns = [unknown for key, _ in self.terms for unknown in _factors(key)]
        counts = [self.constant, *(count for _, count in self.terms)]
        return min(counts) >= 0 and all(isinstance(unknown, AxisSize) for unknown in unknowns)


def _factors(key: Hashable) -> Counter[Hashable]:
    return Counter(dict(key.powers) if isinstance(key, _Product) else {key: 1})


def _term(factors: Counter[Hashable], count: int) -> Linear:
    if not factors:
        return Linear(count)
    key = next(iter(factors)) if factors.total() == 1 else _Product(frozenset(factors.items()))
    return Linear.unknown(key).times(count)


def product_of(sizes: Iterable[Linear]) -> Linear:
    return math.prod(sizes, start=Linear(1))


def whole_factor(size: Linear, multiple: Linear) -> int | None:
    if size.value:
        factor = (multiple.value or 0) // size.value
    else:
        factor = max((count for _, count in multiple.terms), default=0) // max((n for _, n in size.terms), default=1)
    return factor if factor > 0 and size.times(factor) == multiple else None
