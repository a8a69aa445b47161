"""Arithmetic on complex tensors that are held as their real and imaginary parts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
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


def magnitude(value: Pair) -> Tensor:
    """The squares of a float32 leave its range outside 1e-19 to 1e19, so only the ratio of the parts is squared."""
    if len(value) == 1:
        return tf.abs(value[0])
    sizes = [tf.abs(part) for part in value]
    larger = tf.maximum(*sizes)
    ratio = tf.minimum(*sizes) / tf.maximum(larger, _tiny(larger))
    return larger * tf.sqrt(ratio * ratio + 1)


def _tiny(like: Tensor) -> float:
    return float(np.finfo(like.dtype.as_numpy_dtype).tiny)


def divide(left: Pair, right: Pair) -> Pair:
    if len(right) == 1:
        return [part / right[0] for part in left]
    larger = tf.maximum(*map(tf.abs, right))
    scaled = divide(right, [larger])  # Its squares stay in range.
    return divide(multiply(left, conjugate(scaled)), [power(scaled) * larger])


def divide_or_zero(left: Pair, right: Pair) -> Pair:
    is_zero = tf.equal(sum(map(tf.abs, right[1:]), tf.abs(right[0])), 0)
    return [tf.where(is_zero, tf.zeros((), part.dtype), part) for part in divide(left, right)]


def both(value: Pair) -> Pair:
    return value if len(value) == 2 else [value[0], tf.zeros_like(value[0])]


def exponential(value: Pair) -> Pair:
    real, imaginary = both(value)
    return multiply([tf.exp(real)], [tf.cos(imaginary), tf.sin(imaginary)])
