"""`convert --stream` against TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad import CtpadError, Runner, convert
from tf2onnx_ctpad.cli.demo_networks import seeded

layers = keras.layers


def strided_unet():
    x = keras.Input((None, 1), name="x")
    first = layers.Conv1D(8, 8, 4, "same", activation="elu")(x)
    second = layers.Conv1D(8, 3, 1, "causal", dilation_rate=2)(layers.MaxPool1D(2)(first))
    merged = layers.Concatenate()([layers.UpSampling1D(2)(layers.LayerNormalization()(second)), first])
    return seeded(keras.Model(x, layers.Conv1DTranspose(1, 8, 4, "same")(merged)))


def masking_denoiser():
    recurrent = layers.GRU(33, return_sequences=True)
    recurrent.build([None, None, 33])
    seeded(recurrent)

    def call(x):
        spectrum = tf.signal.stft(x[..., 0], 64, 16)
        mask = tf.sigmoid(recurrent(tf.abs(spectrum)))
        window = tf.signal.inverse_stft_window_fn(16)
        return tf.signal.inverse_stft(spectrum * tf.cast(mask, tf.complex64), 64, 16, window_fn=window)

    return call


def learned_frames():
    """As in DTLN's second half, and in Conv-TasNet."""
    weights = random_array([32, 32]) / 6
    return lambda x: tf.signal.overlap_and_add(tf.tanh(tf.signal.frame(x[..., 0], 32, 8) @ weights), 8)


def spectrogram_model():
    x = keras.Input((None, 1), name="x")
    image = layers.Reshape((-1, 16, 1))(layers.Conv1D(16, 8, 4)(x))
    hidden = layers.Conv2D(4, 3, (1, 2), "same", activation="relu")(layers.ZeroPadding2D(((2, 0), (0, 0)))(image))
    hidden = layers.Conv2DTranspose(1, 3, (1, 2), "same")(hidden)
    return seeded(keras.Model(x, layers.LSTM(4, return_sequences=True)(layers.Reshape((-1, 16))(hidden))))


@pytest.mark.parametrize("times", [1, 5])
@pytest.mark.parametrize(
    "make, grid, length",
    [(strided_unet, 8, 200), (masking_denoiser, 16, 333), (learned_frames, 8, 99), (spectrogram_model, 4, 99)],
)
def test_the_pieces_joined_are_tensorflows_output(make, grid, length, times):
    source, x = make(), random_array([1, length, 1])
    signature = [tf.TensorSpec([None, None, 1], name="x")]
    runner = Runner(convert.from_function(tf.function(source), signature, stream=grid * times)[0], "cpu")
    pieces = [runner.run(chunk) for chunk in np.split(x, range(grid * times, length, grid * times), 1)]
    actual = np.concatenate([value for piece in (*pieces, runner.flush()) for value in piece.values()], 1)
    expected = np.asarray(source(x))
    assert actual.shape == expected.shape
    assert np.square(actual - expected).sum() < 1e-10 * np.square(expected).sum()  # That is 100 dB.


def test_a_bidirectional_layer_is_refused():
    x = keras.Input((None, 2))
    with pytest.raises(CtpadError, match="runs backwards"):
        convert.from_keras(keras.Model(x, layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)), stream=4)
