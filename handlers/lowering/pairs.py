"""Arithmetic on complex tensors that are held as their real and imaginary parts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

Tensor = Any
Pair = list[Tensor]  # This holds the real part, and the imaginary part unless that is zero.


def multiply(left: Pair, right: Pair, times: Callable[[Tensor, Tensor], Tensor] = operator.mul) -> Pair:
    if len(left) == 1 or len(right) == 1:
        return [times(a, b) for a in left for b in right]
    real = times(left[0], right[0]) - times(left[1], right[1])
    return [real, times(left[0], right[1]) + times(left[1], right[0])]


def conjugate(value: Pair) -> Pair:
    return [value[0], *(-part for part in value[1:])]


def power(value: Pair) -> Tensor:
    return value[0] * value[0] + value[1] * value[1] if len(value) == 2 else value[0] * value[0]


def divide(left: Pair, right: Pair) -> Pair:
    if len(right) == 1:
        return [part / right[0] for part in left]
    return divide(multiply(left, conjugate(right)), [power(right)])


def divide_or_zero(left: Pair, right: Pair) -> Pair:
    is_zero = tf.equal(power(right), 0)
    return [tf.where(is_zero, tf.zeros((), part.dtype), part) for part in divide(left, right)]


def both(value: Pair) -> Pair:
    return value if len(value) == 2 else [value[0], tf.zeros_like(value[0])]


def exponential(value: Pair) -> Pair:
    real, imaginary = both(value)
    return multiply([tf.exp(real)], [tf.cos(imaginary), tf.sin(imaginary)])
