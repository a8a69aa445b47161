"""Where an input's axis lies in each tensor that is computed from it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tf2onnx_ctpad.shapes.expressions import ONE, Size, axis_size

N = axis_size("periods", 0)  # The input is a whole number of periods longer than its least length.
_FUNCTIONS: dict[str, Callable[..., int]] = {"floordiv": operator.floordiv, "min": min, "max": max}


@dataclass(frozen=True)
class Track:
    """Where the axis lies in one tensor."""

    axis: int
    size: Size
    rate: Fraction = Fraction(1)  # Elements for each one of the input.
    left: int = 0  # In a tile, so many elements at each end differ from those of a whole run.
    right: int = 0
    outer: Size = ONE  # If a Reshape has merged it with others, this is the size of those before it.
    is_merged: bool = False
    end: str = ""  # "head" or "tail", if the tensor is only a fixed piece from there.

    @property
    def least(self) -> int:
        return at_zero(self.size)


def at_zero(size: Size) -> int:
    """Return the value at N = 0."""
    total = size.constant
    for factors, count in size.terms:
        values = (_FUNCTIONS[item.function](*map(at_zero, item.operands)) if item.function else 0 for item in factors)
        total += count * math.prod(values)
    return total
