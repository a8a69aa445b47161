"""Colour ops, prefix products, binning, and a filter for each sample. Expected values come from TensorFlow."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, ops, run
from tf2onnx_ctpad import convert
from tf_support import agree, as_tflite, converted

IMAGES = [None, None, None, 3]
COLOUR_OPS = {
    "to hsv": tf.image.rgb_to_hsv,
    "from hsv": tf.image.hsv_to_rgb,
    "more saturation": lambda x: tf.image.adjust_saturation(x, 1.4),
    "less saturation": lambda x: tf.image.adjust_saturation(x, 0.3),
    "computed saturation": lambda x: tf.image.adjust_saturation(x, 1 + x[0, 0, 1, 2] / 300),
    "hue": lambda x: tf.image.adjust_hue(x, 0.3),
    "hue backwards": lambda x: tf.image.adjust_hue(x, -0.8),
    "contrast": lambda x: tf.image.adjust_contrast(x, 1.5),
    "grey": tf.image.rgb_to_grayscale,
    "yuv": lambda x: tf.image.yuv_to_rgb(0.9 * tf.image.rgb_to_yuv(x)),
    "in a loop": lambda x: tf.map_fn(lambda image: tf.image.adjust_saturation(image, 1.4), x),
}


def exactly(body, signature, *feeds, **options):
    model = converted(body, signature, **options)
    for x in feeds:
        expected, actual = body(tf.constant(x)).numpy(), run(model, x)
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected)
    return model


@pytest.mark.parametrize("name", COLOUR_OPS)
def test_colour_ops_on_greys_ties_and_values_out_of_range(name):
    model = converted(COLOUR_OPS[name], IMAGES)
    every_order = np.float32(list(itertools.product([0, 0.25, 0.5, 1], repeat=3))).reshape(1, 8, 8, 3)
    for x in (every_order, every_order * 255, random_array([2, 5, 7, 3])):
        assert_close(run(model, x), COLOUR_OPS[name](tf.constant(x)), 2e-5)


@pytest.mark.parametrize("exclusive, reverse", itertools.product([False, True], repeat=2))
@pytest.mark.parametrize("length", [None, 9])
def test_cumulative_products_keep_zeros_and_signs(exclusive, reverse, length):
    def body(x):
        return tf.math.cumprod(x, -2, exclusive, reverse)

    numbers = np.random.default_rng(0).choice(np.float32([-2, -1, 0, 0.5, 1, 1, 2, 3]), (4, 17, 3))
    feeds = [numbers[:, :size] for size in ([length] if length else [0, 1, 2, 8, 9, 17])]
    assert ("Loop" in ops(exactly(body, [None, length, 3], *feeds))) == (length is None)


def test_a_cumulative_product_of_integers():
    exactly(lambda x: tf.math.cumprod(tf.shape(x)), [None] * 3, random_array([2, 3, 5]))


EDGES = [-1.0, -0.5, -0.5, 0.0, 0.25, 1.0]
BINNINGS = {
    "left": lambda x: tf.searchsorted([EDGES] * 2, x),
    "right": lambda x: tf.searchsorted([EDGES] * 2, x, "right", tf.int64),
    "integers": lambda x: tf.searchsorted([[-3, 0, 0, 2]] * 2, tf.cast(x * 4, tf.int32)),
    "computed edges": lambda x: tf.searchsorted(tf.sort(x[:, 1:]), x, "right"),
    "unsorted edges": lambda x: tf.searchsorted(x[:, 1:], x) + 64 * tf.searchsorted(x, x, "right"),
    "weighted counts of each row": lambda x: tf.math.bincount(tf.cast(tf.abs(x) * 4, tf.int32), x, 4, 4, axis=-1),
    "bucketize": lambda x: tf.raw_ops.Bucketize(input=x, boundaries=EDGES),
    "one bucket": lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[]),
    "histogram": lambda x: tf.histogram_fixed_width(x, [-1.0, 1.0], 8),
    "bins of a histogram": lambda x: tf.histogram_fixed_width_bins(x, [-1.0, 1.0], 8),
    "counts": lambda x: tf.math.bincount(tf.cast(tf.abs(x) * 4, tf.int32), minlength=4, maxlength=4),
    "weighted counts": lambda x: tf.math.bincount(tf.cast(tf.abs(x) * 4, tf.int32), x, minlength=4, maxlength=4),
    "a peak's position": lambda x: tf.unravel_index(tf.argmax(tf.reshape(x, [-1]), 0, tf.int32), tf.shape(x)),
    "several positions": lambda x: tf.unravel_index(tf.cast(tf.abs(x[0]) * 9, tf.int64), np.int64([2, 3, 4])),
}


@pytest.mark.parametrize("name", BINNINGS)
def test_binning_of_values_that_lie_on_the_edges(name):
    quarters = np.float32(np.random.default_rng(0).integers(-6, 7, (2, 40)) / 4)
    exactly(BINNINGS[name], [2, None], quarters, quarters[:, :9], quarters[:, :2])


@pytest.mark.parametrize("name", ["left", "right", "bucketize"])
def test_binning_of_values_that_are_not_finite(name):
    exactly(BINNINGS[name], [2, None], np.float32([[np.nan, np.inf], [-np.inf, 0]]))


def own_filters(x):
    return random_array([1, 3, 3, 3, 2], 3) * (1 + tf.reduce_mean(x, [1, 2]))[:, None, None, :, None]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    "transposed, stride, padding", [(0, 1, "SAME"), (0, 2, "SAME"), (1, 2, "SAME"), (1, 2, "VALID")]
)
def test_stylegans_modulated_convolution_at_any_batch(layout, transposed, stride, padding):
    size = 6 // stride if not transposed else 12 + (padding == "VALID")

    def fused(x):
        """The batch becomes the groups of one convolution."""
        batch, is_first = tf.shape(x)[0], layout == "NCHW"
        planes = tf.reshape(tf.transpose(x, [0, 3, 1, 2]), [1, -1, 6, 6])
        planes = planes if is_first else tf.transpose(planes, [0, 2, 3, 1])
        if transposed:
            filters = tf.reshape(tf.transpose(own_filters(x), [1, 2, 4, 0, 3]), [3, 3, 2, -1])
            shape = [1, batch * 2, size, size] if is_first else [1, size, size, batch * 2]
            y = tf.nn.conv2d_transpose(planes, filters, shape, stride, padding, layout)
        else:
            filters = tf.reshape(tf.transpose(own_filters(x), [1, 2, 3, 0, 4]), [3, 3, 3, -1])
            y = tf.nn.conv2d(planes, filters, stride, padding, layout)
        y = y if is_first else tf.transpose(y, [0, 3, 1, 2])
        return tf.transpose(tf.reshape(y, [-1, 2, size, size]), [0, 2, 3, 1])

    def alone(x):
        filters = own_filters(x)[0]
        if transposed:
            return tf.nn.conv2d_transpose(x, tf.transpose(filters, [0, 1, 3, 2]), [1, size, size, 2], stride, padding)
        return tf.nn.conv2d(x, filters, stride, padding)

    model = converted(fused, [None, 6, 6, 3])
    for x in (random_array([1, 6, 6, 3]), random_array([3, 6, 6, 3])):
        assert_close(run(model, x), np.concatenate([alone(sample[None]) for sample in x]))


def test_one_filter_of_a_computed_size_stays_one_convolution():
    def body(x):
        return tf.nn.conv2d(x, tf.transpose(x[:, :3, :3], [1, 2, 3, 0]), 1, "SAME")

    assert "MatMul" not in ops(agree(body, [None, 6, 6, None], [2, 6, 6, 3]))


def test_the_cuda_provider_runs_them_all(place):
    def body(x):
        x = tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(tf.image.adjust_hue(tf.image.adjust_saturation(x, 1.4), 0.1)))
        return tf.raw_ops.Bucketize(input=tf.math.cumprod(x, 1), boundaries=EDGES)

    assert not place(converted(body, [None, 8, 8, 3]))[0].copies


def test_a_tflite_transform_that_is_cast_to_real(tmp_path):
    def body(x):
        return tf.cast(tf.signal.rfft(x), tf.float32)

    model, _ = convert.from_tflite(as_tflite(body, [2, 16], tmp_path))
    assert_close(run(model, random_array([2, 16])), body(random_array([2, 16])))
