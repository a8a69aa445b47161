"""Lower bounds on sizes, from what must hold for a run to succeed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tf2onnx_ctpad.shapes.expressions import Size, Unknown

_LARGEST_BOUND = 1 << 12


def least_value(size: Size, least: Mapping[Unknown, int]) -> int:
    """Return a lower bound on a tensor's size, if no axis is empty and each symbol has at least its `least` value."""
    return _value_if_growing(size, least) or 0


def least_symbols(limits: Iterable[tuple[Size, int]]) -> dict[Unknown, int]:
    """Return the least value of each axis's symbol at which every size reaches its limit."""
    least: dict[Unknown, int] = {}
    for size, limit in set(limits):
        symbols = _symbols(size)
        if len(symbols) != 1 or _value_if_growing(size, least) is None:
            continue
        (symbol,) = symbols
        while least_value(size, least) < limit and least.get(symbol, 1) < _LARGEST_BOUND:
            least[symbol] = least.get(symbol, 1) + 1
    return least


def _symbols(size: Size) -> set[Unknown]:
    inner = (_symbols(operand) for unknown in size.unknowns for operand in unknown.operands)
    return {unknown for unknown in size.unknowns if not unknown.function}.union(*inner)


def _value_if_growing(size: Size, values: Mapping[Unknown, int]) -> int | None:
    """Return the size at these values, unless it can shrink as a symbol grows."""
    total = size.constant
    for factors, count in size.terms:
        numbers = [_unknown_if_growing(unknown, values) for unknown in factors]
        known = [number for number in numbers if number is not None and (number >= 0 or len(factors) == 1)]
        if count < 0 or len(known) < len(factors):
            return None
        total += count * math.prod(known)
    return total


def _unknown_if_growing(unknown: Unknown, values: Mapping[Unknown, int]) -> int | None:
    if not unknown.function:
        return values.get(unknown, 1) if unknown.is_from_shapes else None
    left, right = (_value_if_growing(operand, values) for operand in unknown.operands)
    if left is None or right is None:
        return None
    if unknown.function == "floordiv":
        return left // right if right > 0 and not unknown.operands[1].terms else None
    return {"min": min(left, right), "max": max(left, right), "broadcast": max(left, right)}.get(unknown.function)
