"""Further steps for random graphs: recurrent cells, loops, attention, activations, flips and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lab.cases.dice import Dice
from lab.cases.tf_steps import Step, activation, convolution


def recurrent(dice: Dice, x: Any) -> Step:
    kernel, recurrent_kernel, bias = dice.weights([x.shape[-1], 8]), dice.weights([2, 8]), dice.array([8])
    # A gate must stay between 0 and 1, or the cell would amplify rounding errors from step to step.
    gate: Callable[[Any], Any] = dice.pick(tf.sigmoid, tf.sigmoid, lambda value: tf.nn.softsign(value) / 2 + 0.5)
    leak, is_backwards = dice.pick(1, 1, 0.9), dice.chance(0.3)
    order = dice.random.permutation(4).tolist()

    def lstm(states: Any, step: Any) -> Any:
        parts = tf.split(step @ kernel + bias + states[0] @ recurrent_kernel, 4, -1)
        enter, forget, show, candidate = (parts[index] for index in order)
        cell = gate(forget) * states[1] * leak + tf.sigmoid(enter) * tf.tanh(candidate)
        return tf.sigmoid(show) * tf.tanh(cell), cell

    def gru(states: Any, step: Any) -> Any:
        fed, kept = tf.split(step @ kernel, 4, -1), tf.split(states[0] @ recurrent_kernel + bias, 4, -1)
        update, reset = (gate(fed[index] + kept[index]) for index in order[:2])
        return (update * states[0] + (leak - update) * tf.tanh(fed[order[2]] + reset * kept[order[3]]),)

    cell, count = dice.pick((lstm, 2), (gru, 1))

    def run(x: Any, _: Any) -> Any:
        steps = tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]]), [1, 0, 2])
        first = (tf.zeros([tf.shape(x)[0], 2]),) * count
        return tf.transpose(tf.scan(cell, steps[::-1] if is_backwards else steps, first)[0], [1, 0, 2])

    return run


def for_each_sample(dice: Dice, x: Any) -> Step:
    inner = dice.pick(convolution, activation, piecewise, flipping)(dice, x[:1])
    return lambda x, other: tf.map_fn(lambda sample: inner(sample[None], other)[0], x)


def attention(dice: Dice, x: Any) -> Step:
    weights, bias = [dice.weights([x.shape[-1], 2, 3]) for _ in range(2)], dice.array([2, 3])
    scale = dice.pick(0.5, 1, -2)

    def attend(x: Any, _: Any) -> Any:
        query, key = (tf.einsum("...c,chd->...hd", x, item) + bias for item in weights)
        scores = tf.nn.softmax(tf.einsum("...qhd,...khd->...hqk", query, key) * scale)
        return tf.einsum("...hqk,...kc->...qc", scores, x)

    return attend


def piecewise(dice: Dice, x: Any) -> Step:
    slope, shift, top = dice.array(x.shape[-1:]), dice.pick(0, 0, 3, 0.5), dice.pick(1, 6)
    function: Callable[[Any], Any] = dice.pick(
        lambda x: tf.nn.relu(x) + slope * tf.minimum(x, shift),
        lambda x: tf.where(x < shift, slope * x, x),
        lambda x: x * tf.clip_by_value(x * 2 + shift, 0, top) / top,
        lambda x: tf.maximum(tf.minimum(x - shift, top), -0.2) * tf.math.reciprocal(2 + tf.abs(x)),
        lambda x: tf.atan2(x, tf.abs(x) + slope**2 + 0.1),
    )
    return lambda x, _: function(x)


def flipping(dice: Dice, x: Any) -> Step:
    axes = [axis for axis in range(len(x.shape)) if dice.chance(0.4)]
    return lambda x, _: tf.reverse(x, axes)


def computed_indexing(dice: Dice, x: Any) -> Step:
    def part() -> Callable[[Any], Any]:
        options: list[Callable[[Any], Any]] = [lambda n: slice(None), lambda n: slice(n - 1, None), lambda n: n - 1]
        options += [
            lambda n: slice(None, n, 2),
            lambda n: slice(-n, 2 * n),
            lambda n: -n,
            lambda n: None,
            lambda n: ...,
        ]
        return options[dice.below(len(options))]

    parts = [part() for _ in range(1 + dice.below(len(x.shape)))]
    return lambda x, _: x[tuple(item(tf.shape(x)[0]) for item in parts)]


def filtering(dice: Dice, x: Any) -> Step:
    gain = complex(*dice.array([2]))

    def filtered(x: Any, _: Any) -> Any:
        """Filter an image. Along a recording, verification would choose a length beyond the transform's limit."""
        planes = tf.transpose(x, [0, 3, 1, 2])
        return tf.transpose(tf.signal.irfft2d(tf.signal.rfft2d(planes) * gain, tf.shape(x)[1:3]), [0, 2, 3, 1])

    return filtered


STEPS = [recurrent, for_each_sample, attention, piecewise, flipping, computed_indexing, filtering] * 5
