"""Short-time Fourier transforms, and the complex arithmetic between them."""

import pytest
import tensorflow as tf

from support import assert_safe_for_cuda, ops
from tf_support import agree, keras_of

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
