"""Integer expressions for sizes that are known only at run time.

Expressions are kept in a normal form, so two of them compare equal only if they have the same value in every run.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

# Producers write this number, or a larger one, for "no limit", as in a slice that runs to the end. It is read so here.
UNLIMITED = 10**9


@dataclass(frozen=True, order=True)
class Unknown:
    """A symbol, or a function of two sizes that a polynomial cannot express. Its name identifies it."""

    name: str
    is_never_negative: bool = field(default=False, compare=False)
    is_from_shapes: bool = field(default=False, compare=False)  # It does not depend on the values in any tensor.
    function: str = field(default="", compare=False)
    operands: tuple[Size, ...] = field(default=(), compare=False)


Factors = tuple[Unknown, ...]


@dataclass(frozen=True)
class Size:
    """A polynomial with integer coefficients: a constant, plus multiples of products of unknowns."""

    constant: int = 0
    terms: tuple[tuple[Factors, int], ...] = ()
    # A tensor's size is not negative, even if its expression looks as if it could be, as `height - 2` does.
    is_length: bool = field(default=False, compare=False)

    @property
    def value(self) -> int | None:
        """The size as a number, or None if it is not constant."""
        return None if self.terms else self.constant

    @property
    def unknowns(self) -> list[Unknown]:
        return [unknown for factors, _ in self.terms for unknown in factors]

    @property
    def is_from_shapes(self) -> bool:
        return all(unknown.is_from_shapes for unknown in self.unknowns)

    @property
    def is_never_negative(self) -> bool:
        if self.is_length:
            return True
        has_no_minus = self.constant >= 0 and all(count > 0 for _, count in self.terms)
        return has_no_minus and all(unknown.is_never_negative for unknown in self.unknowns)

    @property
    def is_negative(self) -> bool:
        return (-self - 1).is_never_negative

    def as_length(self, is_length: bool = True) -> Size:
        """Return this size, marked as never negative."""
        return Size(self.constant, self.terms, True) if is_length and self.terms else self

    def __str__(self) -> str:
        parts = [
            "*".join([str(count)] * (count != 1) + [item.name for item in factors]) for factors, count in self.terms
        ]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)

    def __add__(self, other: Size | int) -> Size:
        other = _as_size(other)
        total = polynomial([*_all_terms(self), *_all_terms(other)])
        return total.as_length(self.is_never_negative and other.is_never_negative)

    def __neg__(self) -> Size:
        return Size(-self.constant, tuple((factors, -count) for factors, count in self.terms))

    def __sub__(self, other: Size | int) -> Size:
        return self + -other

    def __mul__(self, other: Size | int) -> Size:
        other = _as_size(other)
        pairs = itertools.product(_all_terms(self), _all_terms(other))
        total = polynomial((tuple(sorted(left + right)), a * b) for (left, a), (right, b) in pairs)
        return total.as_length(self.is_never_negative and other.is_never_negative)

    def __floordiv__(self, other: Size | int) -> Size:
        other = _as_size(other)
        if (exact := self.divided_exactly(other)) is not None:
            quotient = exact
        elif other.value is not None and other.value > 0:
            quotient = _floor_divide(self, other.value)
        elif self.value is not None and other.value:
            quotient = Size(self.value // other.value)
        else:
            quotient = apply("floordiv", self, other, self.is_never_negative and other.is_never_negative)
        return quotient.as_length(self.is_never_negative and other.is_never_negative)

    def __mod__(self, other: Size | int) -> Size:
        other = _as_size(other)
        return (self - self // other * other).as_length(other.is_never_negative)

    def divided_exactly(self, divisor: Size) -> Size | None:
        """Return the quotient if `divisor` is a single term that divides every term of this size."""
        if len(_all_terms(divisor)) != 1:
            return None
        ((removed, count),) = _all_terms(divisor)
        quotient = polynomial(
            (tuple(sorted((Counter(factors) - Counter(removed)).elements())), multiple // count)
            for factors, multiple in _all_terms(self)
        )
        return quotient if quotient * divisor == self else None


ZERO, ONE = Size(0), Size(1)


def _as_size(value: Size | int) -> Size:
    return value if isinstance(value, Size) else Size(int(value))


def _all_terms(size: Size) -> tuple[tuple[Factors, int], ...]:
    return (*size.terms, ((), size.constant)) if size.constant else size.terms


def polynomial(terms: Iterable[tuple[Factors, int]]) -> Size:
    """Return the sum of `terms`, each of which is its sorted factors and its coefficient."""
    totals: dict[Factors, int] = {}
    for factors, count in terms:
        totals[factors] = totals.get(factors, 0) + count
    constant = totals.pop((), 0)
    return Size(constant, tuple(sorted(term for term in totals.items() if term[1])))


def symbol(unknown: Unknown) -> Size:
    return Size(0, (((unknown,), 1),))


def axis_size(tensor: str, axis: int) -> Size:
    return symbol(Unknown(f"shape({tensor!r})[{axis}]", is_never_negative=True, is_from_shapes=True))


def element(tensor: str, index: int) -> Size:
    """Return a symbol for one value in an integer tensor."""
    return symbol(Unknown(f"{tensor!r}[{index}]"))


def apply(function: str, left: Size, right: Size, is_never_negative: bool) -> Size:
    """Return a symbol for the result of `function`. The same operands always give the same symbol."""
    is_from_shapes = left.is_from_shapes and right.is_from_shapes
    return symbol(Unknown(f"{function}({left}, {right})", is_never_negative, is_from_shapes, function, (left, right)))


def _floor_divide(size: Size, divisor: int) -> Size:
    """Take the whole multiples out first, so that `(n - 2) // 2 + 1` and `n // 2` get the same form."""
    if size.terms and size.terms[0][1] < 0:  # Then `-(-n // 2)` and `(n + 1) // 2` get the same form too.
        return -_floor_divide(-size + divisor - 1, divisor)
    whole = polynomial((factors, count // divisor) for factors, count in _all_terms(size))
    rest = size - whole * divisor
    if not rest.terms:
        return whole
    common = math.gcd(divisor, *(count for _, count in rest.terms))
    rest, divisor = polynomial((factors, count // common) for factors, count in _all_terms(rest)), divisor // common
    inner = rest.unknowns[0]
    if rest - rest.constant == symbol(inner) and inner.function == "floordiv":
        dividend, first = inner.operands
        if first.value is not None and first.value > 0:  # (n // a + c) // b is (n + c * a) // (a * b).
            return whole + (dividend + first * rest.constant) // (first * divisor)
    return whole + apply("floordiv", rest, Size(divisor), rest.is_never_negative)


def divide_toward_zero(left: Size, right: Size) -> Size:
    """Divide as ONNX's Div does on integers."""
    if right.is_never_negative and left.is_never_negative:
        return left // right
    if right.is_never_negative and (-left).is_never_negative:
        return -(-left // right)
    return left.divided_exactly(right) or apply("truncdiv", left, right, False)


def is_at_most(left: Size, right: Size) -> bool:
    """Return whether `left <= right` is proved."""
    for size, limit in ((left, right), (right, -left)):
        is_ordinary = size.terms and abs(size.constant) < 2**28 and all(abs(count) < 2**16 for _, count in size.terms)
        if (limit.value or 0) >= UNLIMITED and is_ordinary and size.is_from_shapes:
            return True
    return _rounds_to_no_less_than_zero(right - left) or (right.is_never_negative and (-left).is_never_negative)


def _rounds_to_no_less_than_zero(size: Size) -> bool:
    """Also prove the likes of `4 * ((n + 3) // 4) - n`, since `d * (a // d)` lies between `a - d + 1` and `a`."""
    if size.is_never_negative:
        return True
    for (unknown, *others), count in size.terms:
        if not others and unknown.function == "floordiv" and (divisor := unknown.operands[1].value or 0) > 0:
            worst = unknown.operands[0] - (divisor - 1 if count > 0 else 0)
            least_multiple = (size - symbol(unknown) * count) * divisor + worst * count
            return _rounds_to_no_less_than_zero(least_multiple + (divisor - 1))  # An integer above -1 is at least 0.
    return False


def maximum(left: Size, right: Size) -> Size:
    is_never_negative = left.is_never_negative or right.is_never_negative
    for larger, smaller in ((left, right), (right, left)):
        if is_at_most(smaller, larger):
            return larger.as_length(is_never_negative)
    first, second = sorted((left, right), key=str)
    return apply("max", first, second, is_never_negative)


def minimum(left: Size, right: Size) -> Size:
    is_never_negative = left.is_never_negative and right.is_never_negative
    for larger, smaller in ((left, right), (right, left)):
        if is_at_most(smaller, larger):
            return smaller
    first, second = sorted((left, right), key=str)
    return apply("min", first, second, is_never_negative)


def broadcast(left: Size, right: Size) -> Size:
    """Return the size of an elementwise result. Two different sizes must be equal in a run, unless one of them is 1."""
    if right in (left, ONE):
        return left
    if left == ONE:
        return right
    if not_one := [size for size in (left, right) if _is_never_one(size)]:
        return simplest(not_one)
    for whole, part in ((left, right), (right, left)):
        for unknown in whole.unknowns:
            if unknown.function == "broadcast" and whole == symbol(unknown) and part in unknown.operands:
                return whole
    first, second = sorted((left, right), key=str)
    return apply("broadcast", first, second, True)


def _is_never_one(size: Size) -> bool:
    step = math.gcd(*(count for _, count in size.terms))
    return (size.constant - 1) % step != 0 if step else size.constant != 1


def simplest(sizes: Iterable[Size]) -> Size:
    """Return the simplest of several expressions that must be equal for a run to succeed."""
    return min(sizes, key=lambda size: (bool(size.terms), sum(bool(item.function) for item in size.unknowns)))


def product_of(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


def whole_factor(size: Size, multiple: Size) -> int | None:
    """Return the positive integer by which `size` must be multiplied to give `multiple`, if there is one."""
    if size == ZERO or multiple == ZERO:
        return None
    factor = _all_terms(multiple)[0][1] // _all_terms(size)[0][1]
    return factor if factor > 0 and size * factor == multiple else None
