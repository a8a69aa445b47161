"""Random TensorFlow graphs around a transposed convolution. Their expected values are those of eager TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from lab.cases import sequence_steps
from lab.cases.dice import Dice
from lab.cases.layer_space import Array
from lab.cases.tf_steps import STEPS, Step, transposed_convolution

_MOST_ELEMENTS = 20_000
_MASK = -1e9
FIRST_SEED_WITH_SEQUENCES = 2500  # Tests name seeds below it, whose graphs must stay the same.


@dataclass(frozen=True)
class RandomGraph:
    function: Any
    signature: list[Any]
    opset: int
    examples: list[tuple[Array, list[Array]]]  # an input, and the outputs for it
    steps: list[str]


def draw(seed: int) -> RandomGraph:
    dice = Dice(seed)
    shape = [dice.pick(1, 2), *dice.several(dice.pick(1, 2, 2, 2, 3), 2, 3, 4, 5, 6), dice.pick(1, 2, 3)]
    dynamic = dice.pick([], [], [0], range(len(shape) - 1), range(len(shape) - 1))
    shapes = [shape, [size + dice.pick(1, 2) if axis in dynamic else size for axis, size in enumerate(shape)]]
    signature = [tf.TensorSpec([None if axis in dynamic else size for axis, size in enumerate(shape)], name="x")]
    runs = [[tf.constant(dice.array(sizes))] for sizes in shapes]
    program: list[tuple[Step, int, int]] = []
    steps = STEPS + sequence_steps.STEPS * (seed >= FIRST_SEED_WITH_SEQUENCES)
    names = []
    length = 3 + dice.below(7)
    layer_position = dice.below(2)
    with tf.Graph().as_default() as traced_graph:
        traced = [tf.compat.v1.placeholder(tf.float32, signature[0].shape)]
    for attempt in range(20 * length):
        is_layers_turn = len(program) == layer_position and attempt < 10
        make = transposed_convolution if is_layers_turn else dice.pick(*steps)
        main = len(program) if dice.chance(0.8) else dice.below(len(program) + 1)
        other = dice.below(len(program) + 1)
        try:
            step = make(dice, runs[0][main])
            results = [step(values[main], values[other]) for values in runs]
            with traced_graph.as_default():
                symbol = step(traced[main], traced[other])
        except (tf.errors.OpError, ValueError, IndexError, TypeError, ZeroDivisionError, NotImplementedError):
            continue
        if symbol.shape.rank and all(map(_is_usable, results)):
            program.append((step, main, other))
            names.append(make.__name__)
            for values, result in zip([*runs, traced], [*results, symbol], strict=True):
                values.append(result)
        if len(program) == length:
            break
    outputs = sorted({len(program), dice.pick(len(program), 1 + dice.below(len(program)))})
    is_masked = dice.chance(0.1)

    def results_of(values: list[Any]) -> list[Any]:
        *others, last = (values[index] for index in outputs)
        return [*others, tf.where(last > 0.123, _MASK, last) if is_masked else last]

    def function(x: Any) -> list[Any]:
        values = [x]
        for step, main, other in program:
            values.append(step(values[main], values[other]))
        return results_of(values)

    examples = [(values[0].numpy(), [value.numpy() for value in results_of(values)]) for values in runs]
    return RandomGraph(tf.function(function, autograph=False), signature, 9 + dice.below(10), examples, names)


def _is_usable(value: Any) -> bool:
    array = value.numpy()
    return bool(1 <= array.ndim <= 6 and 0 < array.size <= _MOST_ELEMENTS and np.abs(array).max() < 30)
