"""Symbolic sizes against Python's own integers, on seeded random expressions."""

import itertools
import math
import operator
import random

import pytest

from lab.real_sizes import evaluate
from tf2onnx_ctpad.shapes import expressions
from tf2onnx_ctpad.shapes.expressions import Size, axis_size, element, is_at_most, whole_factor

H, W, SIGNED = axis_size("x", 1), axis_size("x", 2), element("offsets", 0)
RUNS = [dict(zip((H, W, SIGNED), run, strict=True)) for run in itertools.product((0, 1, 2, 7, 12), (0, 3, 8), (-5, 4))]
FUNCTIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (expressions.maximum, max),
    (expressions.minimum, min),
    (expressions.divide_toward_zero, lambda left, right: math.trunc(left / right)),
]


def random_expression(dice, depth):
    """A symbolic size, and its value in each run. That is None where it divides by zero."""
    if not depth or dice.random() < 0.15:
        size = dice.choice([H, H, W, SIGNED, *map(Size, (-3, -1, 1, 2, 2, 3, 4))])
        return size, [run.get(size, size.constant) for run in RUNS]
    symbolic, plain = dice.choice(FUNCTIONS)
    (left, lefts), (right, rights) = random_expression(dice, depth - 1), random_expression(dice, depth - 1)

    def result(a, b):
        try:
            return None if None in (a, b) else plain(a, b)
        except ZeroDivisionError:
            return None

    return symbolic(left, right), list(map(result, lefts, rights))


@pytest.mark.parametrize("seed", range(4))
def test_values_signs_and_bounds_hold_in_every_run(seed):
    dice = random.Random(seed)
    for _ in range(300):
        (size, values), (other, other_values) = random_expression(dice, 3), random_expression(dice, 2)
        is_bounded = is_at_most(size, other)
        for run, value, limit in zip(RUNS, values, other_values, strict=True):
            if value is not None:
                assert evaluate(size, run) == value, size
                assert value >= 0 or not size.is_never_negative, size
                assert limit is None or value <= limit or not is_bounded, (size, other)


@pytest.mark.parametrize(
    "left, right",
    [
        ((H - 2) // 2 + 1, H // 2),
        (-(-H // 2), (H + 1) // 2),
        (H // 2 // 4, H // 8),
        (H * W * 8 // (W * 4), H * 2),
        ((H * 4 + 2) // 2, H * 2 + 1),
        (expressions.maximum(H, Size(0)), H),
        (expressions.minimum(H + -H % 32, H), H),
        (expressions.maximum(H // 2 * 2, H), H),
        (expressions.minimum(H, Size(2**31 - 1)), H),
        (expressions.broadcast(expressions.broadcast(H, W), H), expressions.broadcast(W, H)),
    ],
    ids=str,
)
def test_usual_spellings_of_one_size_are_equal(left, right):
    assert left == right


def test_sizes_that_differ_in_some_run_are_not_equal():
    assert (
        H // 2 * 2 != H and expressions.broadcast(H, W) not in (H, W) and expressions.maximum(H - 2, Size(0)) != H - 2
    )
    assert not is_at_most(SIGNED, Size(2**31 - 1))  # A value from data may be any number.


def test_bounds_of_rounded_sizes_are_exact():
    for shift, divisor, factor, slack in itertools.product(range(-2, 6), (2, 3, 4), range(1, 6), range(-3, 4)):
        size, values = (H + shift) // divisor * factor, [(n + shift) // divisor * factor - n for n in range(60)]
        for is_proved, holds in (
            (is_at_most(H + slack, size), min(values) >= slack),
            (is_at_most(size, H + slack), max(values) <= slack),
        ):
            assert is_proved == holds if factor == divisor else holds or not is_proved


def test_whole_factors():
    assert [whole_factor(H + 1, other) for other in (H * 3 + 3, H * 3 + 1, W * 2, Size(0))] == [3, None, None, None]
