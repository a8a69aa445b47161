"""Ops that pick, place or name elements, which stock tf2onnx gets wrong or refuses."""

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import run
from tf2onnx_ctpad import CtpadError, convert
from tf_support import agree, converted

ANY, SIZES = [None, None, None, 2], ([1, 4, 6, 2], [2, 3, 5, 2])
BOXES = [[0.1, 0.2, 0.8, 0.9], [0.9, -0.3, 0.2, 1.2], [0, 0, 1, 1]]  # inside; flipped and outside; the whole


def scatters(x):
    rows = tf.reshape(x, [-1, 2])
    places = tf.range(tf.shape(rows)[0])[:, None] // 3
    pairs = tf.concat([places, places % 2], 1)
    updates = tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub, tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min
    return [
        tf.scatter_nd(places, rows, tf.shape(rows)),
        tf.scatter_nd(pairs, rows[:, 0], tf.shape(rows)),
        tf.scatter_nd([[1], [0], [1]], rows[:3], [4, 2]),
        *(update(-rows, places, rows) for update in updates),
    ]


@pytest.mark.parametrize("opset", [11, 16, 18])
def test_updates_that_land_on_one_place_are_combined(opset):
    agree(scatters, ANY, *SIZES, opset=opset)


@pytest.mark.parametrize("opset", [10, 15])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crop_and_resize(method, opset):
    def body(x):
        owners = [0, tf.shape(x)[0] - 1, 0]
        return [tf.image.crop_and_resize(x, BOXES, owners, size, method, 0.5) for size in ([4, 6], [1, 7])]

    agree(body, ANY, *SIZES, opset=opset)


@pytest.mark.parametrize("equation", ["bnN,bNc->bnc", "...aA,...Ab->...ba", "AaB,ABb->Aba"])
def test_a_capital_of_einsum_is_another_axis(equation):
    for signature in ([2, 3, 3], [None, None, None]):
        agree(lambda x: tf.einsum(equation, x, x[..., :2]), signature, [2, 3, 3])


OTHERS = {
    "the rest of a split": lambda x: [*tf.split(x, [1, -1, 2], 2), *tf.split(x, [-1, tf.shape(x)[0]], 1)],
    "identity matrices": lambda x: [tf.eye(tf.shape(x)[a], tf.shape(x)[b]) for a, b in ((1, 2), (2, 1), (1, 1))],
    "diagonals": lambda x: [tf.linalg.diag(x), tf.linalg.set_diag(x, x[..., 0, :] + 2)],
    "one-hot booleans": lambda x: tf.cast(tf.one_hot(tf.cast(x * 2, tf.int32), 3, False, True), tf.float32),
}


@pytest.mark.parametrize("name", OTHERS)
def test_at_any_size(name):
    agree(OTHERS[name], ANY, *SIZES)


def test_patches_of_any_number_of_channels():
    def body(x):
        return tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1] * 4, "VALID")

    agree(body, [1, 4, 4, None], [1, 4, 4, 2], [1, 4, 4, 3])


def test_a_reshape_of_an_empty_batch():
    def body(x):
        batch, height, width, _ = tf.unstack(tf.shape(x))
        return tf.reshape(x, [batch, height * width, 2])

    assert run(converted(body, ANY), np.zeros([0, 3, 4, 2], "f")).shape == (0, 12, 2)


@pytest.mark.parametrize("divisor", [3, -3, 4, 2**31 - 1])
def test_floor_division_of_the_extreme_integers(divisor):
    x = np.int32([-(2**31), -(2**31) + 1, -7, 0, 7, 2**31 - 1])
    model, _ = convert.from_function(tf.function(lambda x: x // divisor), [tf.TensorSpec([None], tf.int32)])
    np.testing.assert_array_equal(run(model, x), x // divisor)


@pytest.mark.parametrize("method", ["bicubic", "area", "bilinear"])
def test_a_nan_spreads_in_a_resize_only_as_in_tensorflow(method):
    x = random_array([1, 32, 32, 1])
    x[0, 1, 1] = np.nan
    model = converted(lambda x: tf.image.resize(x, [12, 12], method), x.shape)
    np.testing.assert_allclose(run(model, x), tf.image.resize(x, [12, 12], method), atol=1e-5)


def test_a_resize_shrinks_one_axis_before_it_grows_the_other():
    def resize(x):
        return tf.image.resize(x, [tf.shape(x)[2], 2], "area")

    model, x = converted(resize, [1, 2, None, 1]), random_array([1, 2, 50, 1])
    np.testing.assert_allclose(run(model, x), resize(x), atol=1e-5)
    assert [node.attribute[0].i for node in model.graph.node if node.op_type == "Gather" and node.attribute][-2:] == [
        3,
        2,
    ]


def test_a_scatter_into_a_shape_of_unknown_rank_is_lowered():
    def scatter(x):
        shape = tf.ensure_shape(tf.squeeze(tf.cast(x[:, :2] * 0 + 3, tf.int32)), [2])
        return tf.scatter_nd([[0, 1], [2, 2], [0, 1]], x[0], shape)

    x = random_array([1, 3])
    np.testing.assert_allclose(run(converted(scatter, [None, 3]), x), scatter(x), atol=1e-6)


def test_draws_in_two_branches_differ():
    tf.random.set_seed(None)  # With a global seed, TensorFlow too gives both branches the same numbers.

    def noise(x):
        return tf.cond(tf.reduce_sum(x) < 1e9, lambda: tf.random.normal([64]), lambda: x)

    assert np.abs(run(converted(lambda x: noise(x) - noise(x), [64]), random_array([64]))).max() > 0.1


def test_two_draws_from_one_seed_are_equal_or_refused():
    def body(x, second_size):
        seed = tf.random.uniform([2], 0, 1 << 30, tf.int32)
        return x + tf.random.stateless_normal([8], seed) - tf.random.stateless_normal([second_size], seed)[:8]

    x = random_array([8])
    np.testing.assert_allclose(run(converted(lambda x: body(x, 8), [8]), x), x, atol=1e-6)
    with pytest.raises(CtpadError, match="shares a changing seed"):
        converted(lambda x: body(x, 9), [8])


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("dtype", [tf.float16, tf.bool, tf.int32])
def test_a_scatter_of_other_types_and_of_any_number_of_updates(dtype, opset):
    def body(x):
        places = tf.cast(tf.abs(x) * 4, tf.int32)[:, None]
        return tf.cast(tf.scatter_nd(places, tf.cast(x > 0, dtype), [5]), tf.float32)

    model = agree(body, [None], [1], [9], [1000], opset=opset)
    assert not run(model, np.zeros(0, "f")).any()


def test_an_einsum_that_only_transposes_needs_no_opset_12():
    agree(lambda x: tf.einsum("nhHc->Hcnh", x), ANY, *SIZES, opset=10)


@pytest.mark.parametrize("equation", ["nhH->Hn", "nhh->hn"])
def test_an_einsum_that_sums_or_takes_a_diagonal_is_no_transpose(equation):
    agree(lambda x: tf.einsum(equation, x), [2, 3, 3])
