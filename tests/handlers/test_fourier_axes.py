"""Fourier transforms in several axes, of complex input, and in TFLite files."""

import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, ops, run, under_tf32
from tf2onnx_ctpad import CtpadError, convert
from tf_support import agree, as_tflite, converted

FIXED, ANY = [2, 3, 6, 5], [None] * 4
SHAPES = FIXED, [1, 4, 3, 8]
signal = tf.signal


def parts(value):
    return [tf.math.real(value), tf.math.imag(value)] if value.dtype.is_complex else value


def as_complex(x):
    return tf.complex(x, tf.sin(3 * x))


TRANSFORMS = {
    "rfft2d": signal.rfft2d,
    "rfft2d, cut and padded": lambda x: signal.rfft2d(x, [4, 9]),
    "rfft3d": signal.rfft3d,
    "irfft2d": lambda x: signal.irfft2d(as_complex(x)),
    "irfft2d to an odd length": lambda x: signal.irfft2d(as_complex(x), [5, 7]),
    "irfft3d of real input": lambda x: signal.irfft3d(tf.cast(x, tf.complex64)),
    "there and back": lambda x: signal.irfft2d(signal.rfft2d(x) * (1 + 2j), tf.shape(x)[-2:]),
    "fft2d": lambda x: signal.fft2d(as_complex(x)),
    "ifft2d of real input": lambda x: signal.ifft2d(tf.cast(x, tf.complex64)),
    "ifft3d": lambda x: signal.ifft3d(as_complex(x)),
    "shifted": lambda x: signal.fftshift(signal.fft2d(as_complex(x)), [2, 3]),
}


@pytest.mark.parametrize("signature", [FIXED, ANY], ids=["fixed", "any size"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_several_axes(name, signature):
    agree(lambda x: parts(TRANSFORMS[name](x)), signature, *SHAPES[: 1 + (signature is ANY)], plugin=name == "fft2d")


@pytest.mark.parametrize("transform", [signal.fft, signal.ifft])
def test_one_axis_of_complex_input(transform):
    agree(lambda x: parts(transform(as_complex(x))), [None, 12], [2, 12])
    with pytest.raises(CtpadError, match="needs a fixed length"):
        converted(lambda x: parts(transform(as_complex(x))), [None, None])


@pytest.mark.sweep
def test_a_dynamic_axis_that_is_too_long_fails_to_run():
    model = converted(lambda x: signal.irfft2d(as_complex(x)), [None, None])
    with pytest.raises(Exception, match="MatMul"):
        run(model, random_array([1, 4098]))


def test_a_filter_in_frequency_stays_on_the_gpu_and_is_right_under_tf32(place):
    def body(x):
        spectrum = signal.rfft2d(tf.tanh(x))
        return signal.irfft2d(spectrum * tf.complex(tf.math.angle(spectrum), 1.0), tf.shape(x)[-2:])

    models = [converted(body, signature) for signature in ([1, 2, 16, 16], ANY)]
    assert [answer.copies for answer in place(*models)] == [0, 0]
    x = random_array([1, 2, 16, 16])
    for model in models:
        assert_close(run(under_tf32(model), x), body(x), 2e-5)
    assert "Mod" not in ops(models[1])


@pytest.mark.parametrize(
    "body, shape",
    [
        (lambda x: tf.math.real(s := signal.stft(x, 12, 4)) - tf.math.imag(s), [1, 44]),
        (lambda x: tf.abs(signal.stft(x, 16, 4)), [2, 44]),
        (lambda x: tf.math.imag(signal.rfft2d(x)), [2, 4, 8]),
        (lambda x: tf.abs(signal.rfft2d(x, [2, 4])), [2, 4, 8]),
    ],
    ids=["parts", "magnitude", "two axes", "cut"],
)
def test_in_a_tflite_file(body, shape, tmp_path):
    model, _ = convert.from_tflite(as_tflite(body, shape, tmp_path))
    assert_close(run(model, x := random_array(shape)), body(x))
    assert "MatMul" in ops(model) and not {"Cos", "Sin"} & set(ops(model))
