"""Activations, flips, pads, patches, phases, warps and fake quantization, in the few nodes that a person writes."""

import numpy as np
import pytest
import tensorflow as tf
from onnx.numpy_helper import to_array
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from lab.cases.onnx_layers import random_array
from support import nodes, ops, run
from tf2onnx_ctpad import CtpadError, convert
from tf_support import agree, converted, keras_of, stacked

ANY, SHAPES = [None, None, None, 2], ([1, 4, 6, 2], [2, 7, 5, 2])
ALPHA = np.float32([0.3, -1.5])
relu, relu6 = tf.nn.relu, tf.nn.relu6


def conv(x, padding="SAME"):
    return tf.nn.conv2d(x, random_array([3, 3, x.shape[-1], 2]) * 2, 1, padding)


def between_convolutions(middle, **options):
    found = ops(agree(lambda x: conv(middle(conv(x))), ANY, *SHAPES, **options))
    assert found[:2] == ["Transpose", "Conv"] and found[-2:] == ["Conv", "Transpose"]
    return found[2:-2]


ACTIVATIONS = {
    "two Relus": (lambda x: relu(x) - ALPHA * relu(-x), ["PRelu"]),
    "maximum and minimum": (lambda x: tf.maximum(0.0, x) + ALPHA * tf.minimum(0.0, x), ["PRelu"]),
    "absolute value": (lambda x: relu(x) + ALPHA * (x - abs(x)) * 0.5, ["PRelu"]),
    "where": (lambda x: tf.where(x >= 0, x, x * ALPHA), ["PRelu"]),
    "where, negated": (lambda x: tf.where(0 > x, x * 0.1, x), ["LeakyRelu"]),  # noqa: SIM300
    "hard sigmoid": (lambda x: relu6(x + 3) / 6, ["HardSigmoid"]),
    "Keras 2's hard sigmoid": (lambda x: tf.clip_by_value(x * 0.2 + 0.5, 0, 1), ["HardSigmoid"]),
    "hard swish": (lambda x: x * (relu6(x + 3) * (1 / 6)), ["HardSigmoid", "Mul"]),
    "hard swish, divided last": (lambda x: x * relu6(x + 3) / 6, ["HardSigmoid", "Mul"]),
    "hard swish by minimum": (lambda x: tf.minimum(relu(3 + x), 6) * x / 6, ["HardSigmoid", "Mul"]),
}
NEAR_ACTIVATIONS = {
    "a scale above zero": lambda x: 1.001 * relu(x) - ALPHA * relu(-x),
    "another kink": lambda x: relu(x) - ALPHA * relu(0.1 - x),
    "another tensor": lambda x: relu(x) - ALPHA * relu(-tf.tanh(x)),
    "a threshold": lambda x: tf.where(x > 0.1, x, x * ALPHA),
    "the wrong side": lambda x: tf.where(x < 0, x, x * ALPHA),
    "a slope above one in a maximum": lambda x: tf.maximum(x, x * np.float32([0.3, 1.5])),
    "a ramp to less than one": lambda x: x * relu6(x + 3) * 0.1666,
    "a ramp from below zero": lambda x: tf.clip_by_value(x * 0.2 + 0.5, -0.1, 1),
    "a shift behind the product": lambda x: (x * tf.clip_by_value(x, -3, 3) + 3) / 6,
    "a reciprocal": lambda x: 1 / tf.clip_by_value(x + 3, 1, 6),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    activation, expected = ACTIVATIONS[name]
    assert between_convolutions(activation) == expected


@pytest.mark.parametrize("name", NEAR_ACTIVATIONS)
def test_near_misses_of_activations(name):
    assert not {"PRelu", "HardSigmoid"} & set(between_convolutions(NEAR_ACTIVATIONS[name]))


def test_slopes_that_broadcast_the_input_make_no_prelu():
    assert "PRelu" not in ops(agree(lambda x: relu(x) - ALPHA * relu(-x), [None, 1], [3, 1]))


@pytest.mark.parametrize("version", [2, 3])
def test_keras_prelu_with_a_slope_for_each_position(version):
    keras = keras_of(version)
    body = stacked(keras, SHAPES[0], keras.layers.Conv2D(3, 3), keras.layers.PReLU())
    assert ops(agree(body, SHAPES[0])) == ["Transpose", "Conv", "PRelu", "Transpose"]


@pytest.mark.parametrize("axes", [[1], [1, 2], [-1, 0], []], ids=str)
def test_flips(axes):
    assert between_convolutions(lambda x: tf.reverse(x, axes)) == ["Slice"] * bool(axes)


def test_a_flip_of_an_empty_axis():
    agree(lambda x: tf.reverse(x, [0, 1]), [None, None], [0, 3], [2, 0], [1, 1])


@pytest.mark.parametrize(
    "pads, most", [([[1, 0], [1, 1]], 1), ([[2, 2], [2, 2]], 6), ([[4, 0], [0, 5]], 4), ([[0, 0], [1, 3]], 3)], ids=str
)
def test_symmetric_padding(pads, most):
    found = between_convolutions(lambda x: tf.pad(x, [[0, 0], *pads, [0, 0]], "SYMMETRIC"))
    assert len(found) <= most and set(found) <= {"Pad", "Slice", "Concat"}


def test_symmetric_padding_by_computed_widths():
    def to_a_multiple(x):
        missing = -tf.shape(x) % 4
        return tf.pad(x, [[0, 0], [missing[1], 0], [missing[2] // 2, (missing[2] + 1) // 2], [0, 0]], "SYMMETRIC")

    assert not {"Compress", "Transpose"} & set(between_convolutions(to_a_multiple))


@pytest.mark.parametrize(
    "pads, value, is_folded",
    [
        ([[0, 0], [1, 2], [3, 0], [0, 0]], 0, True),
        ([[0, 0], [1, 1], [1, 1], [0, 1]], 0, False),
        ([[0, 0], [1, 1], [1, 1], [0, 0]], 1, False),
    ],
    ids=["zeros", "also the channels", "ones"],
)
def test_a_pad_before_the_first_convolution(pads, value, is_folded):
    assert (
        "Pad" not in ops(agree(lambda x: conv(tf.pad(x, pads, constant_values=value), "VALID"), ANY, *SHAPES))
    ) == is_folded


@pytest.mark.parametrize("signature", [ANY, SHAPES[0], SHAPES[1]], ids=str)
@pytest.mark.parametrize(
    "size, stride, padding",
    [([2, 2], [2, 2], "VALID"), ([2, 2], [2, 2], "SAME"), ([2, 2], [1, 1], "VALID"), ([2, 3], [2, 3], "VALID")],
    ids=str,
)
def test_patches(size, stride, padding, signature):
    def body(x):
        return tf.image.extract_patches(x, [1, *size, 1], [1, *stride, 1], [1] * 4, padding)

    found = ops(agree(body, signature, *(SHAPES if signature is ANY else [signature])))
    assert ("SpaceToDepth" in found) == (size == stride == [2, 2] and (padding == "VALID" or signature is SHAPES[0]))


@pytest.mark.parametrize("dtype, limit", [("float32", 4e-7), ("float64", 1e-14)])
def test_phase_and_arctangent(dtype, limit):
    magnitudes = np.concatenate([[0, 1, 1e-20, 1e20], np.geomspace(1e-3, 1e3, 100)])
    y, x = np.meshgrid(*[np.concatenate([magnitudes, -magnitudes])] * 2)
    points = np.stack([y, x]).astype(dtype)
    function = tf.function(lambda p: tf.stack([tf.atan2(p[0], p[1]), tf.atan(p[0])]))
    model, _ = convert.from_function(function, [tf.TensorSpec(points.shape, dtype)], verify=False)
    exact = points.astype(np.float64)
    assert "Atan" not in ops(model)
    np.testing.assert_allclose(run(model, points), [np.arctan2(*exact), np.arctan(exact[0])], limit, 1e-37)


def warp(x, transforms, interpolation="BILINEAR", fill_mode="CONSTANT", fill_value=0.0):
    options = {"interpolation": interpolation, "fill_mode": fill_mode, "fill_value": fill_value}
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=x, transforms=transforms, output_shape=tf.shape(x)[1:3] * 2 + 1, **options
    )


@pytest.mark.parametrize("interpolation", ["BILINEAR", "NEAREST"])
@pytest.mark.parametrize("fill_mode", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
def test_warps(fill_mode, interpolation):
    halves = [[1.5, 0, -7.5, 0, 2, -6.5, 0, 0]]  # These points lie between two pixels, where roundings differ.
    perspective = np.float32(
        [[1.1, 0.23, -3.1, -0.31, 0.9, 0.4, 0.013, -0.021], [0.7, 0, 1.03, 0.11, 1.3, -2.07, 0, 0.03]]
    )

    def body(x):
        return [
            warp(x, item, interpolation, fill_mode, 0.7)
            for item in (halves, tf.gather(perspective, tf.range(tf.shape(x)[0])))
        ]

    assert "GridSample" in ops(agree(body, ANY, *SHAPES, opset=16))


def test_a_warp_names_the_opset_that_it_needs():
    with pytest.raises(CtpadError, match=r"GridSample.*converts with --opset 18"):
        converted(lambda x: warp(x, [[1.0, 0, 0, 0, 1, 0, 0, 0]]), ANY)


def test_none_of_these_leaves_the_gpu(place):
    def body(x):
        value = tf.pad(tf.reverse(conv(x), [1, 2]), [[0, 0], [2, 2], [2, 2], [0, 0]], "SYMMETRIC")
        value = warp(tf.atan2(value, conv(value)), [[1.0, 0.1, 0.5, 0, 1, 0, 0.01, 0]], "NEAREST", "REFLECT")
        return conv(warp(value * relu6(value + 3) / 6, [[1.0, 0.1, 0.5, 0, 1, 0, 0, 0]], fill_value=1.0))

    assert [
        answer.copies for answer in place(converted(body, ANY, opset=17), converted(body, SHAPES[0], opset=17))
    ] == [0, 0]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("is_narrow", [True, False], ids=["narrow", "whole"])
@pytest.mark.parametrize(
    "low, high", [(-1.0, 1.0), (-0.3, 1.7), (0.2, 1.0), (0.0, 0.0), ([-1.0, -0.2], [1.0, 0.9])], ids=str
)
def test_fake_quantization_has_every_step_of_tensorflows(low, high, is_narrow, bits):
    quantize = getattr(tf.quantization, "fake_quant_with_min_max_vars" + "_per_channel" * isinstance(low, list))

    def body(x):
        return quantize(x, low, high, bits, is_narrow)

    model, x = converted(body, [None, 2]), np.random.default_rng(0).uniform(-2, 2, (3000, 2)).astype(np.float32)
    np.testing.assert_allclose(run(model, x), body(x), atol=1e-6)
    assert ops(model)[-2:] == ["QuantizeLinear", "DequantizeLinear"]
    if is_narrow and low == -1:  # TensorRT takes no other zero point.
        zero_point = list(nodes(model))[-1].input[2]
        assert [to_array(item) for item in model.graph.initializer if item.name == zero_point] == [0]


@pytest.mark.parametrize(
    "index",
    [
        lambda n: (slice(None), n - 1),
        lambda n: (-n, None, ..., slice(n - 1, None)),
        lambda n: (slice(None), slice(None, 2 * n, 2), None, -1),
        lambda n: (..., slice(-n - 1, 9), n - 1),
        lambda n: (slice(None), slice(n, None, -1)),
    ],
)
def test_slices_with_computed_bounds(index):
    agree(lambda x: x[index(tf.shape(x)[0])], ANY, *SHAPES)


def test_large_integers_are_compared_exactly():
    def body(x):
        large = tf.cast(x > 0, tf.int32) + 2**30
        return tf.cast(large > 2**30, tf.float32), tf.cast(tf.maximum(large, 2**30) - 2**30, tf.float32)

    agree(body, [None], [8])


@pytest.mark.parametrize("signature", [[None, None, 2], [2, 3, 2]], ids=str)
def test_padding_through_a_ragged_tensor(signature):
    def body(x):
        return tf.RaggedTensor.from_tensor(x).to_tensor(0.5, shape=[None, 5, 2])

    shapes = [[2, 3, 2], [1, 7, 2]] if None in signature else [signature]
    assert not {"Compress", "ScatterND"} & set(ops(agree(body, signature, *shapes)))


def test_rows_of_other_lengths_stay_ragged():
    def body(x):
        return tf.RaggedTensor.from_row_splits(tf.reshape(x, [-1]), tf.constant([0, 2, 6], tf.int64)).to_tensor(
            shape=[None, 5]
        )

    assert "Pad" not in ops(agree(body, [2, 3]))


@pytest.mark.parametrize(
    "body, text",
    [
        (tf.linalg.inv, "MatrixInverse.*cannot invert a matrix"),
        (
            lambda x: tf.nn.dilation2d(x[..., None], tf.zeros([2, 2, 1]), [1] * 4, "SAME", "NHWC", [1] * 4),
            "no morphology",
        ),
        (lambda x: tf.raw_ops.Mfcc(spectrogram=x, sample_rate=16000), "Mfcc.*tf.signal"),
        (lambda x: gen_xla_ops.xla_sort(x), "XlaSort.*XLA's own ops"),
        (lambda x: tf.quantization.fake_quant_with_min_max_args(x, num_bits=12), "has 12 bits"),
        (lambda x: tf.roll(x, 1, tf.shape(x)[0] - 1), "cannot convert this Roll"),
    ],
)
def test_what_is_out_of_scope_is_refused_in_plain_words(body, text):
    with pytest.raises(CtpadError, match=text) as refusal:
        converted(body, [None, 3, 3])
    assert "make_sure" not in str(refusal.value)


def test_an_embedding_is_one_gather():
    keras = keras_of(3)
    source = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(5, 3)])
    model, ids = convert.from_keras(source)[0], np.int32([[0, 4, -1]])
    assert ops(model) == ["Gather"] and np.array_equal(run(model, ids), source(ids))
