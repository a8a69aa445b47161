"""Einsum becomes Transposes and a MatMul, with no arithmetic on sizes."""

import random

import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, open_session, ops, sampled
from tf2onnx_ctpad import convert
from tf_support import agree, keras_of, stacked

LEAN = {"Transpose", "MatMul", "Mul", "Reshape", "Squeeze", "Unsqueeze", "ReduceSum", "Identity"}


def random_equation(dice):
    """The terms of an equation, each of whose labels is in one or both operands, and in the result or not."""
    roles = {
        label: dice.choice(["lro", "lr", "lr", "lo", "lo", "ro", "ro", "l", "r"])
        for label in "aAbcde"[: dice.randint(1, 6)]
    }
    terms = [[label for label, role in roles.items() if side in role] for side in "lro"]
    if dice.random() < 0.3:
        terms = [[*term, "..."] if side == 2 or dice.random() < 0.7 else term for side, term in enumerate(terms)]
    return [dice.sample(term, len(term)) for term in terms]


@pytest.mark.parametrize("seed", sampled(range(300), 60))
def test_random_equations(seed):
    dice = random.Random(seed)
    left, right, result = random_equation(dice)
    equation = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    dynamic = {label for label in "aAbcde" if dice.random() < 0.5}
    dotted = [dice.choice([[], [2], [1], [3, 2], [3, 1]]) for _ in range(2)]

    def shapes(size_of):
        return [
            [size for label in term for size in (dots if label == "..." else [size_of(label)])]
            for term, dots in zip((left, right), dotted, strict=True)
        ]

    sizes = {label: dice.randint(1, 4) for label in "aAbcde"}
    signature = shapes(lambda label: None if label in dynamic else sizes[label])
    specs = [tf.TensorSpec(shape, name=name) for shape, name in zip(signature, "xy", strict=True)]
    function = tf.function(lambda x, y: tf.raw_ops.Einsum(inputs=[x, y], equation=equation), autograph=False)
    model, _ = convert.from_function(function, specs, opset=dice.choice([9, 13, 18]), verify=False)
    assert set(ops(model)) <= LEAN and ops(model).count("MatMul") <= 1, equation
    for extra in (0, 2):
        x, y = map(random_array, shapes(lambda label, extra=extra: sizes[label] + extra * (label in dynamic)), (1, 2))
        assert_close(open_session(model).run(None, {"x": x, "y": y})[0], function(x, y), 1e-4)


@pytest.mark.parametrize("equation", ["bii->bi", "bii->b", "bij->j", "bij->jbi"])
def test_one_operand(equation):
    agree(lambda x: tf.einsum(equation, x), [None, 3, 3], [2, 3, 3])


def test_weights_on_the_left_are_one_matrix():
    model = agree(lambda x: tf.einsum("hdc,btc->bthd", random_array([2, 3, 4]), x), [None, None, 4], [2, 5, 4])
    assert ops(model) == ["MatMul", "Reshape"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("rank", [1, 2])
def test_attention(rank, version):
    keras = keras_of(version)
    attention = keras.layers.MultiHeadAttention(2, 4)
    signature = [*[None] * (rank + 1), 8]
    body = stacked(keras, signature, lambda x: attention(x, x))
    found = ops(agree(body, signature, [1, *[3, 2][:rank], 8], [2, *[5, 4][:rank], 8], opset=17, plugin=version == 2))
    assert found.count("MatMul") == 6 and "Einsum" not in found
    assert rank == 2 or (len(found) <= 20 and "Shape" not in found)


def test_causal_attention_stays_on_the_gpu(place):
    models = []
    for keras in (keras_of(2), keras_of(3)):
        attention = keras.layers.MultiHeadAttention(2, 4)
        body = stacked(keras, [None, None, 8], lambda x, attention=attention: attention(x, x, use_causal_mask=True))
        models.append(agree(body, [None, None, 8], [1, 3, 8], [2, 5, 8]))
    assert [answer.copies for answer in place(*models)] == [0, 0]


@pytest.mark.parametrize("lower, upper", [(-1, 0), (0, -1), (1, 2), (-1, -1)])
def test_band_part(lower, upper):
    def body(x):
        return [
            tf.cast(tf.linalg.band_part(item, lower, upper), tf.float32) for item in (x, x > 0, tf.cast(x * 9, tf.int8))
        ]

    agree(body, [None, None, None], [2, 3, 5], [1, 4, 2])
