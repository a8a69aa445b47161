"""Inputs on which a plain translation is wrong: ties, NaN, extreme sizes, and resizing at sizes of any ratio."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, nodes, ops, run, sampled
from tf2onnx_ctpad import audit, convert
from tf_support import agree, as_tflite, converted, keras_of

ANY = [None, None, None, 2]
SIZES = [1, 31, 37, 2], [2, 5, 3, 2], [1, 1, 90, 2]
METHODS = ["bicubic", "area", "lanczos3", "bilinear", "gaussian", "mitchellcubic", "lanczos5"]


@pytest.mark.parametrize("case", sampled(itertools.product(METHODS, [False, True]), 8), ids=str)
def test_resizing_at_any_size(case, place):
    method, antialias = case
    model = agree(lambda x: tf.image.resize(x, [11, 20], method, antialias=antialias), ANY, *SIZES)
    agree(lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2 // 3 + 1, method, antialias=antialias), ANY, *SIZES)
    assert "MatMul" not in ops(model) and place(model)[0].copies == 0


@pytest.mark.parametrize("op", ["ResizeBicubic", "ResizeArea"])
@pytest.mark.parametrize("aligns", [False, True])
def test_tensorflow_1s_resizing_at_any_size(op, aligns):
    agree(lambda x: getattr(tf.raw_ops, op)(images=x, size=[7, 40], align_corners=aligns), ANY, *SIZES[:2])


@pytest.mark.parametrize("kernel", ["box", "lanczos1", "triangle"])
def test_a_translated_resize_at_any_size(kernel):
    placing = {"size": [9, 8], "scale": [0.5, 1.7], "translation": [2.25, -1.5], "kernel_type": kernel}
    agree(lambda x: tf.raw_ops.ScaleAndTranslate(images=x, **placing), ANY, *SIZES[:2])


def test_a_nan_spreads_no_further_in_an_area_resize():
    def body(x):
        return tf.image.resize(x, [4, 4], "area")

    x = random_array([1, 8, 12, 2])
    x[0, 2, 3] = np.nan
    assert np.array_equal(np.isnan(run(converted(body, ANY), x)), np.isnan(body(x)))


PIXELS = np.arange(256, dtype=np.float32)[:, None].repeat(2, 1) / np.float32(127.5) - 1
quantization = tf.quantization
QUANTIZERS = {
    "pixels": lambda x: quantization.fake_quant_with_min_max_args(x, -1.0, 1.0),
    "narrow, 4 bits": lambda x: quantization.fake_quant_with_min_max_args(x * 15, -7.0, 7.0, 4, True),
    "variables": lambda x: quantization.fake_quant_with_min_max_vars(x + 1, 0.0, 4.0),
    "each channel": lambda x: quantization.fake_quant_with_min_max_vars_per_channel(x, [-1.0, -3.0], [1.0, 1.0]),
    "requantized": lambda x: quantization.fake_quant_with_min_max_args(QUANTIZERS["pixels"](x), -2.0, 2.0),
    "weights": lambda x: x * QUANTIZERS["pixels"](PIXELS),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_fake_quantization_at_ties(name):
    assert_close(run(converted(QUANTIZERS[name], PIXELS.shape), PIXELS), QUANTIZERS[name](PIXELS), 1e-6)


def test_a_layer_between_two_quantizers_keeps_its_weights():
    """onnxruntime would quantize them anew, if the second quantizer came right behind the layer."""
    quantize, weights = QUANTIZERS["pixels"], random_array([1, 1, 2, 2])

    def body(x):
        return quantize(tf.nn.conv2d(quantize(x), weights, 1, "SAME"))

    x = random_array([1, 6, 6, 2])
    assert_close(run(converted(body, x.shape), x), body(x), 1e-6)


EXTREMES = np.float32([[3, 4], [3e-25, 4e-25], [3e20, -4e20], [0, 1e-30], [-2e30, 1]])
COMPLEX = {
    "magnitude": tf.abs,
    "phase": lambda z: tf.math.real(tf.sign(z)),
    "quotient": lambda z: tf.math.imag(tf.math.conj(z) * np.complex64(1 + 2j) / z),
    "quotient or zero": lambda z: tf.math.real(tf.math.divide_no_nan(z * np.complex64(2 + 1j), z)),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers_whose_squares_leave_float32(name):
    model = converted(lambda x: COMPLEX[name](tf.complex(x[:, 0], x[:, 1])), [None, 2])
    exact = COMPLEX[name](tf.constant(EXTREMES[:, 0] + 1j * EXTREMES[:, 1].astype(np.float64)))
    np.testing.assert_allclose(run(model, EXTREMES), exact, 1e-6, 1e-37 if name == "magnitude" else 1e-6)


def test_a_power_spectrum_takes_no_root_and_tflites_magnitude_keeps_its_range(tmp_path):
    assert "Sqrt" not in ops(agree(lambda x: tf.abs(tf.signal.rfft(x)) ** 2, [2, 16]))
    x = random_array([2, 16]) * np.float32(1e-25)
    model = convert.from_tflite(as_tflite(lambda x: tf.abs(tf.signal.rfft(x)), x.shape, tmp_path))[0]
    np.testing.assert_allclose(run(model, x), np.abs(np.fft.rfft(x.astype(float))), 1e-4)


@pytest.mark.parametrize(
    "body, is_merged",
    [
        (lambda x: tf.where(x > 0, x, 0.0), False),
        (lambda x: tf.where(tf.logical_not(x > 0), 0.0, x), False),
        (lambda x: tf.where(x >= 0, x, 0.0) + 0.1 * tf.where(x < 0, x, 0.0), False),
        (lambda x: tf.where(x < 0, 0.0, x), True),
        (lambda x: tf.where(x > 0, x, 0.1 * x), True),
    ],
)
def test_a_where_that_removes_nan_is_no_activation(body, is_merged):
    model, x = converted(body, [None]), np.float32([1, np.nan, -1, 2] * 8)
    np.testing.assert_allclose(run(model, x), body(x), 1e-6)
    assert ("Where" not in ops(model)) == is_merged


@pytest.mark.parametrize("mode", ["CONSTANT", "NEAREST", "REFLECT"])
def test_a_warp_whose_horizon_crosses_the_image(mode):
    def body(x):
        transforms = np.float32([[1, 0, 0, 0, 1, 0, 0, -0.25]])
        settings = {"fill_value": 3.0, "interpolation": "BILINEAR", "fill_mode": mode}
        return tf.raw_ops.ImageProjectiveTransformV3(images=x, transforms=transforms, output_shape=[9, 9], **settings)

    agree(body, ANY, [1, 9, 9, 2], opset=17)


def test_upsampling_by_a_large_factor_is_not_merged_into_far_larger_weights():
    keras = keras_of(3)
    layers = [keras.Input((1, 1, 128)), keras.layers.UpSampling2D(32), keras.layers.Conv2D(64, 3, padding="same")]
    source = keras.Sequential(layers)
    assert convert.from_keras(source)[0].ByteSize() < 1.1 * 4 * source.count_params()


@pytest.mark.parametrize(
    "dtype, opset, target", [("float32", 15, "tensorrt"), ("int32", 16, "cuda"), ("int64", 18, "cuda")]
)
def test_scatters_on_each_target(dtype, opset, target):
    def body(x):
        places, updates = tf.cast(tf.abs(x[:, None]) * 40, tf.int32), tf.cast(x * 1e6, dtype)
        return tf.scatter_nd(places, updates, [40]), tf.tensor_scatter_nd_max(tf.zeros([40], dtype), places, updates)

    model = agree(body, [None], [500], limit=1e-6, opset=opset, target=target)
    assert audit(model).ok and (target == "cuda" or "TopK" not in [node.op_type for node in nodes(model)])


@pytest.mark.parametrize("shape", [[1, 1, 4, 2], [1, 4, 1, 2]])
def test_an_area_resize_of_one_row_with_aligned_corners(shape):
    def body(x):
        return tf.raw_ops.ResizeArea(images=x, size=tf.shape(x)[1:3] + 2, align_corners=True)

    x = random_array(shape)
    assert_close(run(converted(body, [None, None, None, 2]), x), np.nan_to_num(body(x)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_bits": 16},
        {"num_bits": 7},
        {"narrow_range": True},
        {"round_mode": "HALF_UP"},
        {"signed_input": False},
        {"range_given": False},
        {"axis": 1, "range_given": False, "num_bits": 4},
    ],
    ids=str,
)
def test_quantize_and_dequantize(options):
    low, high = ([-1.0, -3.0], [127 / 128, 2.0]) if "axis" in options else (-1.0, 127 / 128)

    def body(x):
        return tf.raw_ops.QuantizeAndDequantizeV2(
            input=x, input_min=low, input_max=high, **{"range_given": True} | options
        )

    x = np.concatenate([np.arange(-600, 600) / 256, random_array([1000])], dtype=np.float32).reshape(-1, 2)
    assert np.array_equal(run(converted(body, [None, 2]), x), body(x))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_whose_first_item_is_written_before_its_loop(reverse):
    def body(x):
        return tf.scan(lambda total, item: total * 0.5 + item, x, reverse=reverse)

    model = converted(body, [None, 3])
    for x in (random_array([5, 3]), random_array([1, 3])):
        assert_close(run(model, x), body(x))
