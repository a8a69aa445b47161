"""Short-time Fourier transforms, and the complex arithmetic between them."""

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, assert_safe_for_cuda, ops, run
from tf2onnx_ctpad import CtpadError, convert
from tf_support import agree, converted, keras_of

FRAMES = [(16, 4, 16), (12, 5, 16), (15, 4, 15), (8, 8, 8)]  # length, step, transform length
LENGTHS = [1, 64], [2, 77], [1, 35]
PARTS = {
    "parts": lambda z: (tf.math.real(z), tf.math.imag(z)),
    "magnitude": tf.abs,
    "phase": lambda z: tf.abs(z) * tf.cos(tf.math.angle(z) + 1),
    "product": lambda z: tf.math.real(z[:, 1:] * tf.math.conj(z[:, :-1])),
}


def assert_convolutions(model, *expected):
    assert_safe_for_cuda(model)
    assert [op for op in ops(model) if op in ("Conv", "ConvTranspose", "MatMul", "STFT", "DFT")] == list(expected)


@pytest.mark.parametrize("signature", [[1, 64], [None, None]], ids=["fixed", "any length"])
@pytest.mark.parametrize("pad_end", [False, True])
@pytest.mark.parametrize("length, step, transform", FRAMES)
def test_a_mask_between_the_transform_and_its_inverse(length, step, transform, pad_end, signature):
    def body(x):
        spectrum = tf.signal.stft(x, length, step, transform, pad_end=pad_end)
        masked = spectrum * tf.cast(tf.sigmoid(tf.abs(spectrum)), tf.complex64)
        return tf.signal.inverse_stft(masked, length, step, transform)

    model = agree(body, signature, *LENGTHS[: 1 if signature[0] else None])
    assert_convolutions(model, "Conv", "ConvTranspose")


@pytest.mark.parametrize("plugin", [False, True], ids=["ours", "plugin"])
@pytest.mark.parametrize("part", PARTS)
def test_what_is_read_from_a_spectrum(part, plugin):
    model = agree(lambda x: PARTS[part](tf.signal.stft(x, 16, 4)), [None, None], *LENGTHS, plugin=plugin)
    assert_convolutions(model, "Conv")


@pytest.mark.parametrize("shape", [[50], [2, 3, 50]], ids=str)
def test_other_ranks(shape):
    window = tf.signal.inverse_stft_window_fn(4)
    model = agree(lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 16, 4), 16, 4, window_fn=window), shape)
    assert_convolutions(model, "Conv", "ConvTranspose")


@pytest.mark.parametrize("signature", [[1, 64], [None, None]], ids=["fixed", "any length"])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("length, step, transform", FRAMES[:2])
def test_the_forms_of_keras(length, step, transform, center, signature):
    functions = keras_of(3).ops

    def body(x):
        real, imaginary = functions.stft(x, length, step, transform, "hamming", center)
        return functions.istft((tf.tanh(real), imaginary), length, step, transform, window="hamming", center=center)

    model = agree(body, signature, *LENGTHS[: 1 if signature[0] else None])
    assert_convolutions(model, "Conv", "ConvTranspose")


def spectrum(x):
    return tf.signal.stft(x, 8, 4)


COMPLEX = {
    "parts that broadcast": lambda x: tf.reduce_sum(tf.complex(x[: tf.shape(x)[0] // 2], x), 0),
    "square": lambda x: spectrum(x) ** 2,
    "mask": lambda x: tf.math.divide_no_nan(spectrum(x), spectrum(x) * np.array([0, 1, 2j, 1, 1], "complex64")),
    "sign": lambda x: tf.sign(spectrum(x)),
    "product": lambda x: tf.einsum("nab,ncb->nac", spectrum(x), spectrum(x * x)),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_further_complex_arithmetic(name):
    agree(lambda x: [part(COMPLEX[name](x)) for part in (tf.math.real, tf.abs)], [None, None], [2, 24])


def test_pinning_makes_a_transform_convertible():
    def body(x):
        return tf.signal.irfft(tf.signal.rfft(x) * 2)

    with pytest.raises(CtpadError, match="RFFT needs a fixed length"):
        converted(body, [1, None])
    agree(body, [1, None], [1, 64], shape_override={"x": [1, 64]})


def test_a_complex_op_that_we_lack_is_named():
    with pytest.raises(CtpadError, match="this Tanh cannot be converted on complex numbers"):
        converted(lambda x: tf.abs(tf.tanh(spectrum(x))), [1, 24])


def test_a_complex_op_that_the_user_keeps_stays():
    function = tf.function(lambda x: tf.abs(tf.signal.rfft(x)), autograph=False)
    kept = {"RFFT": "mine", "ComplexAbs": "mine"}
    model, _ = convert.from_function(function, [tf.TensorSpec([1, 8])], custom_ops=kept, verify=False)
    assert {node.op_type for node in model.graph.node if node.domain == "mine"} == set(kept)


def framed(among_frames):
    return lambda x: tf.abs(tf.signal.rfft(among_frames(tf.signal.frame(x, 16, 4))))


def overlapped(among_frames):
    def body(x):
        bins = tf.signal.frame(x, 9, 9)
        return tf.signal.overlap_and_add(among_frames(tf.signal.irfft(tf.complex(bins, -bins))), 4)

    return body


# Each op does nothing to a short signal of ordinary loudness, so only a proof can tell it from the plain transform.
RARELY_ACTIVE = {
    "gate": lambda frames: frames * tf.cast(tf.reduce_max(tf.abs(frames), -1, True) > 0.01, tf.float32),
    "limiter": lambda frames: tf.clip_by_value(frames, -50, 50),
    "first frames": lambda frames: frames[:, :100],
    "last frames": lambda frames: frames[:, -100:],
    "first signals": lambda frames: frames[:4],
    "gain by length": lambda frames: frames * tf.cast(tf.shape(frames)[1] // 100 + 1, tf.float32),
}
NEAR_MISSES = {
    **{f"{name} before rfft": framed(op) for name, op in RARELY_ACTIVE.items()},
    **{f"{name} behind irfft": overlapped(op) for name, op in RARELY_ACTIVE.items()},
    "a cut signal": lambda x: framed(tf.identity)(x[:, :1000]),
    "a cut result": lambda x: overlapped(tf.identity)(x)[:, :300],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_the_users_own_op_among_the_frames_stays(name):
    body = NEAR_MISSES[name]
    model = converted(body, [None, None])
    for x in (random_array([1, 64]) * 1e-3, random_array([5, 1203]) * 1e3):
        assert_close(run(model, x) / x.max(), body(tf.constant(x)) / x.max(), 2e-5)
