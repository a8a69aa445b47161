"""Where an input's axis lies in each tensor that is computed from it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, Unknown, axis_size, product_of

N = axis_size("periods", 0)  # The input is a whole number of periods longer than its least length.
_FUNCTIONS: dict[str, Callable[..., Size]] = {"floordiv": operator.floordiv}


@dataclass(frozen=True)
class Track:
    """Where the axis lies in one tensor."""

    axis: int
    size: Size
    rate: Fraction = Fraction(1)  # Elements for each one of the input.
    left: int = 0  # In a tile, so many elements at each end differ from those of a whole run.
    right: int = 0
    origin: Fraction = Fraction(0)  # Where among the input's elements the first begins.
    outer: Size = ONE  # If a Reshape has merged it with others, this is the size of those before it.
    is_merged: bool = False
    end: str = ""  # "head" or "tail", if the tensor is only a fixed piece from there.

    @property
    def least(self) -> int:
        return at_zero(self.size)


def with_periods(size: Size, periods: Size) -> Size:
    """Return `size` with another value for N."""

    def value(item: Unknown) -> Size:
        return (
            _FUNCTIONS[item.function](*(with_periods(own, periods) for own in item.operands))
            if item.function
            else periods
        )

    return sum((product_of(map(value, factors)) * count for factors, count in size.terms), Size(size.constant))


def at_zero(size: Size) -> int:
    return with_periods(size, ZERO).constant


def ratio_of(before: Size, after: Size) -> Fraction | None:
    """Return the number that `after` is times `before`, if there is one."""
    if not before.terms or not after.terms:
        return None
    ratio = Fraction(after.terms[0][1], before.terms[0][1])
    return ratio if after * ratio.denominator == before * ratio.numerator else None
