"""TensorFlow's idioms become the op that was meant, and their near misses do not. Both must equal TensorFlow."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
import tf2onnx

from lab.cases.onnx_layers import random_array
from support import assert_close, attributes, nodes, ops, run
from tf2onnx_ctpad import CtpadError, convert
from tf_support import agree, as_tflite, converted, keras_of, stacked, up

ANY, SHAPES = [None, None, None, 2], ([2, 3, 4, 2], [1, 5, 2, 2])
GAMMA, BETA = random_array([4], 1) + 2, random_array([4], 2)
LAYOUT = {"Reshape", "Shape", "Tile", "Expand", "Unsqueeze", "Squeeze", "Gather"}
either_size = pytest.mark.parametrize("is_fixed", [True, False], ids=["fixed", "any size"])


def between_layers(middle, is_fixed=False, rank=2, **options):
    """The ops that `middle` adds between two transposed convolutions, of which the first gives four channels."""
    shapes = [[2, *[3, 4, 2][:rank], 2], [1, *[5, 2, 3][:rank], 2]]
    signature = shapes[0] if is_fixed else [*[None] * (rank + 1), 2]
    model = agree(lambda x: up(middle(up(x, 4))), signature, *shapes[: 1 if is_fixed else 2], **options)
    return Counter(ops(model)) - Counter({"ConvTranspose": 2, "Slice": 2, "Transpose": 2})


def layer(version, rank, name, *arguments, **named):
    keras = keras_of(version)
    return stacked(keras, [*[None] * (rank + 1), 4], getattr(keras.layers, name)(*arguments, **named))


def by_moments(x, axes, epsilon=1e-3):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + epsilon)


def in_groups(x, axes=(1, 2, 4), back=tf.shape):
    sizes = tf.shape(x)
    return tf.reshape(by_moments(tf.reshape(x, [sizes[0], sizes[1], sizes[2], 2, 2]), list(axes)), back(x))


def without_keepdims(x):
    mean, variance = tf.nn.moments(x, [1, 2])
    return (x - tf.reshape(mean, [-1, 1, 1, 4])) / tf.expand_dims(tf.expand_dims((variance + 1e-3) ** 0.5, 1), 1)


def with_new_axes(x):
    mean, variance = tf.nn.moments(x, [1, 2])
    return (x - mean[:, None, None]) * tf.math.rsqrt(variance[..., None, None, :] + 1e-3)


def by_squares(x):
    mean = tf.reduce_mean(x, [1, 2], True)
    return GAMMA * (x - mean) / tf.sqrt(tf.reduce_mean(x * x, [1, 2], True) - mean * mean + 0.1)


INSTANCE = {"InstanceNormalization": 1}
GROUP = INSTANCE | {"Reshape": 2, "Shape": 1, "BatchNormalization": 1}
LAYER = {"Transpose": 2, "MatMul": 1, "Sub": 1, "LayerNormalization": 1}
WRITTEN_OUT = {
    "instance": (lambda x: GAMMA * by_moments(x, [1, 2]) + BETA, INSTANCE),
    "batch_normalization": (
        lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x, [1, 2], keepdims=True), BETA, GAMMA, 0.1),
        INSTANCE,
    ),
    "no keepdims": (without_keepdims, INSTANCE),
    "new axes": (with_new_axes, INSTANCE),
    "layer, channels first": (
        lambda x: tf.transpose(by_moments(tf.transpose(x, [0, 3, 1, 2]), [1]), [0, 2, 3, 1]),
        LAYER,
    ),
    "squares": (by_squares, INSTANCE),
    "channels first": (
        lambda x: tf.transpose(by_moments(tf.transpose(x, [0, 3, 1, 2]), [2, 3]), [0, 2, 3, 1]),
        INSTANCE,
    ),
    "group": (lambda x: in_groups(x) * GAMMA + BETA, GROUP),
    "layer": (lambda x: by_moments(x, [-1]) * GAMMA + BETA, LAYER),
}


def at_most(actual, expected):
    """At a fixed size some of the nodes may be constants."""
    return not actual - Counter(expected) and any("Normalization" in op for op in actual)


@either_size
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_normalisations_written_out(name, is_fixed):
    middle, expected = WRITTEN_OUT[name]
    assert at_most(between_layers(middle, is_fixed, opset=17), expected)


@either_size
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("rank, groups, expected", [(1, 2, GROUP), (2, 1, GROUP), (3, 4, INSTANCE), (2, 0, LAYER)])
def test_keras_normalisations(rank, groups, expected, version, is_fixed):
    middle = (
        layer(version, rank, "GroupNormalization", groups) if groups else layer(version, rank, "LayerNormalization")
    )
    assert at_most(between_layers(middle, is_fixed, rank, opset=17), expected)


def mixed(x, mean_axes=(1, 2), variance_axes=(1, 2), other=tf.identity):
    mean = tf.reduce_mean(other(x), mean_axes, True)
    return (x - mean) * tf.math.rsqrt(tf.nn.moments(x, list(variance_axes), keepdims=True)[1] + 0.1)


NOT_NORMALISATIONS = {
    "over the batch": lambda x: by_moments(x, [0, 1, 2]),
    "over the width": lambda x: by_moments(x, [2]),
    "other axes for the mean": lambda x: mixed(x, mean_axes=[1]),
    "mean of another value": lambda x: mixed(x, other=tf.abs),
    "epsilon outside": lambda x: (x - tf.reduce_mean(x, [1, 2], True)) / (tf.math.reduce_std(x, [1, 2], True) + 0.1),
    "root mean square": lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True) + 0.1),
    "groups of each column": lambda x: in_groups(x, axes=(1, 4)),
    "reshaped to another shape": lambda x: in_groups(x, back=lambda x: [-1, tf.shape(x)[2], tf.shape(x)[1], 4]),
    "an epsilon for each channel": lambda x: by_moments(x, [1, 2], GAMMA),
}


@pytest.mark.parametrize("name", NOT_NORMALISATIONS)
def test_near_misses_of_a_normalisation(name):
    assert not [op for op in between_layers(NOT_NORMALISATIONS[name], opset=17) if "Normalization" in op]


def test_statistics_that_broadcast_along_another_axis():
    def body(x):
        mean, variance = tf.nn.moments(x, [1])  # [batch, channels] then meets the positions and the channels
        return (x - mean) * tf.math.rsqrt(variance + 0.1)

    assert "InstanceNormalization" not in ops(agree(body, [3, 3, 2]))


def test_what_others_read_survives():
    def body(x):
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        plain = (x - mean) * tf.math.rsqrt(variance + 0.1)
        taller = tf.repeat(x, 2, 1)
        return plain * GAMMA[:2], plain, mean, taller, tf.repeat(taller, 2, 2)

    assert {"InstanceNormalization", "ReduceMean", "Resize"} <= set(ops(agree(body, ANY, *SHAPES)))


@pytest.mark.parametrize("opset", [9, 15, 17])
@pytest.mark.parametrize("axes", [(1, 2), (3,)], ids=["instance", "layer"])
def test_a_large_mean_costs_no_more_digits_than_in_tensorflow(axes, opset):
    x = random_array([1, 96, 96, 16]) + 1000
    exact = (x - x.mean(axes, np.float64, keepdims=True)) / np.sqrt(x.var(axes, np.float64, keepdims=True) + 1e-3)
    model = converted(lambda x: by_moments(x, list(axes)), [None, None, None, 16], opset=opset)
    assert np.abs(run(model, x) - exact).max() <= 2 * np.abs(by_moments(x, list(axes)) - exact).max()


@either_size
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("rank, size", [(1, 3), (2, (2, 3)), (3, (2, 1, 2))])
def test_upsampling(rank, size, version, is_fixed):
    keras = keras_of(version)
    one_launch = {"Resize": 1} if is_fixed or rank > 1 else {"Unsqueeze": 1, "Concat": 1, "Reshape": 1}
    assert between_layers(getattr(keras.layers, f"UpSampling{rank}D")(size), is_fixed, rank) == one_launch


def test_upsampling_of_a_recording_beyond_what_float32_can_count():
    model, x = converted(lambda x: tf.repeat(x, 8, 1), [1, None, 1]), random_array([1, 2**21 + 9, 1])
    assert np.array_equal(run(model, x), x.repeat(8, 1))


def tiled(x, axis, target):
    sizes = tf.unstack(tf.shape(x))
    counts = [2 if index == axis else 1 for index in range(5)]
    return tf.reshape(tf.tile(tf.expand_dims(x, axis), counts), target(*sizes))


NOT_UPSAMPLING = {
    "the whole image twice": lambda x: tiled(x, 1, lambda n, h, w, c: [n, 2 * h, w, 4]),
    "rows into the width": lambda x: tiled(x, 2, lambda n, h, w, c: [n, h, 2 * w, 4]),
    "the batch": lambda x: tf.repeat(x, 2, 0),
    "parts out of order": lambda x: tf.concat(tf.split(x, 4, -1) * 2, -1),
}


@pytest.mark.parametrize("name", NOT_UPSAMPLING)
def test_near_misses_of_upsampling(name):
    assert "Resize" not in between_layers(NOT_UPSAMPLING[name])


@either_size
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("rank", [1, 3])
def test_dense(rank, version, is_fixed):
    assert between_layers(layer(version, rank, "Dense", 3), is_fixed, rank) == {"Transpose": 2, "MatMul": 1, "Add": 1}


def test_hand_written_spellings():
    weights = random_array([2, 2])
    dense = agree(lambda x: tf.reshape(tf.reshape(x, [-1, 2]) @ weights, [-1, 3, 4, 2]), [None, 3, 4, 2], SHAPES[0])
    assert ops(dense) == ["MatMul"]

    def scaled(factor):
        return lambda x: tf.image.resize(x, tf.cast(tf.cast(tf.shape(x)[1:3], tf.float32) * factor, tf.int32))

    assert between_layers(scaled(2.0)) == {"Resize": 1} and "Shape" in between_layers(scaled(1.5))


def test_new_axes_in_any_place():
    agree(lambda x: [x[None, ..., None, :], x[..., None], x[:, None, ..., None], x[:, None, 1:]], ANY, *SHAPES)


def test_keras_2_upsampling_in_tflite(tmp_path):
    layer = keras_of(2).layers.UpSampling1D(2)
    x = random_array([1, 5, 2])
    model = convert.from_tflite(as_tflite(layer, x.shape, tmp_path), verify=False)[0]
    assert "Resize" in ops(model) and np.array_equal(run(model, x), x.repeat(2, 1))


def test_near_misses_of_dense():
    weights = random_array([4, 4])

    def swapped(x):
        n, h, w, _ = tf.unstack(tf.shape(x))
        return tf.reshape(tf.reshape(x, [-1, 4]) @ weights, [n, w, h, 4])

    def shared(x):
        flat = tf.reshape(x, [-1, 4]) @ weights
        return tf.reshape(flat, tf.shape(x)) + tf.reduce_max(flat, 0)

    assert between_layers(swapped)["Reshape"] == between_layers(shared)["Reshape"] == 2


@either_size
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "rank, name, padding",
    [
        (1, "Conv", "causal"),
        (1, "DepthwiseConv", "same"),
        (2, "DepthwiseConv", "valid"),
        (2, "Conv", "same"),
        (3, "Conv", "same"),
    ],
)
def test_dilations(rank, name, padding, version, is_fixed):
    sizes = (4, 2) if name == "Conv" else (2,)
    middle = layer(version, rank, f"{name}{rank}D", *sizes, padding=padding, dilation_rate=3)
    assert between_layers(middle, is_fixed, rank) == {"Conv": 1}


def test_near_miss_of_a_dilation():
    def body(x):
        spread = tf.space_to_batch(x, [2, 2], [[2, 2], [2, 2]])
        return tf.batch_to_space(tf.nn.conv2d(spread, random_array([3, 3, 2, 2]), 1, "SAME"), [2, 2], [[0, 2], [2, 0]])

    (convolution,) = (node for node in nodes(agree(body, [1, 4, 6, 2])) if node.op_type == "Conv")
    assert attributes(convolution)["dilations"] == [1, 1]


def test_a_trim_needs_no_arithmetic_and_its_near_miss_does():
    def trimmed(height):
        return lambda x: tf.slice(x, [0, 1, 0, 0], [tf.shape(x)[0], height(tf.shape(x)), -1, 3])

    assert between_layers(trimmed(lambda sizes: sizes[1] - 2)) == {"Slice": 1}
    assert "Shape" in between_layers(trimmed(lambda sizes: sizes[1] // 2))
    agree(lambda x: tf.slice(x, [0, 0], [-1, tf.shape(x)[1] - 3]), [1, None], [1, 5], [1, 2])  # -1 then takes all


def test_a_scale_and_a_shift_are_one_node_unless_that_costs_digits():
    assert between_layers(lambda x: (tf.tanh(x) - BETA) / GAMMA + 1) == {"Tanh": 1, "BatchNormalization": 1}
    assert ops(agree(lambda x: up((x - BETA[:2]) * GAMMA[:2]), ANY, *SHAPES))[:2] == ["Transpose", "BatchNormalization"]
    far = np.float32([1e4, 1e4 + 1])
    assert "BatchNormalization" not in ops(agree(lambda x: up((x - far) * GAMMA[:2]), ANY, *SHAPES, offset=1e4))


def excited(x):
    return x * tf.reshape(tf.sigmoid(tf.reduce_mean(x, [1, 2]) @ random_array([4, 4])), [-1, 1, 1, 4])


@pytest.mark.parametrize(
    "middle",
    [excited, lambda x: tf.nn.depth_to_space(x, 2), lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 0], [0, 0]], "REFLECT")],
    ids=["gate", "DepthToSpace", "Pad"],
)
def test_the_layout_carries_through(middle):
    assert "Transpose" not in between_layers(middle)


@either_size
@pytest.mark.parametrize("rank", [1, 2])
def test_tflite(rank, is_fixed, tmp_path):
    weights = random_array([4, 3])

    def body(x):
        x = by_moments(up(x, 4), list(range(1, rank + 1))) * GAMMA + BETA
        for axis in range(1, rank + 1):
            x = tf.repeat(tf.nn.relu(x) if axis == 1 else x, 2, axis)
        x = tf.nn.convolution(x, random_array([*[3] * rank, 4, 4]), padding="SAME", dilations=2)
        return up(tf.nn.relu(tf.tensordot(by_moments(x, [-1]) * GAMMA, weights, 1) + BETA[:3]))

    x = random_array([1, *[3, 4][:rank], 2])
    path = as_tflite(body, x.shape if is_fixed else [1, *[None] * rank, 2], tmp_path)
    if is_fixed and tf2onnx.__version__.startswith("1.16"):
        with pytest.raises(CtpadError, match=r"TFL_FULLY_CONNECTED.*keep_num_dims"):
            convert.from_tflite(path, opset=17)
        pytest.skip("this tf2onnx refuses TFLite's Dense on an image, which the line above holds")
    model = convert.from_tflite(path, opset=17, verify=False)[0]
    assert_close(run(model, x), body(x), 1e-4)
    counts = Counter(ops(model))
    if rank == 1 and not is_fixed:  # A signal of any length is repeated by these.
        counts += Counter({"Resize": counts["Concat"]})
        counts -= Counter(["Unsqueeze", "Concat", "Reshape"])
    assert [counts[op] for op in ("InstanceNormalization", "Resize", "LayerNormalization", "Transpose")] == [1, 1, 1, 4]
    assert not LAYOUT & set(counts)
