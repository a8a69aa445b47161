"""Small audio models: a spectrogram that needs all of float32, and a vocoder that keeps state between calls."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from lab.cases.layer_space import Array
from lab.cases.onnx_layers import random_array

RATE = 16_000


def tone(samples: int = 4000) -> Array:
    """Two clean tones, whose spectra are nearly silent away from their peaks."""
    return (0.5 * np.sin(2 * np.pi * np.outer([440, 1250], np.arange(samples)) / RATE)).astype(np.float32)


def log_mel(signal: Any) -> Any:
    filters = tf.signal.linear_to_mel_weight_matrix(40, 129, RATE, 20, 7600)
    return tf.math.log(tf.matmul(tf.abs(tf.signal.stft(signal, 256, 64)), filters) + 1e-4)


def streaming_vocoder() -> Any:
    """Return a function of [1, frames, 8] that joins each chunk to the end of the last one."""
    tail = tf.Variable(random_array([1, 2, 8], 9), name="tail")

    def step(x: Any) -> Any:
        joined = tf.concat([tail, x], 1)
        tail.assign(joined[:, -2:] + 0.5 * joined[:, :2])
        hidden = tf.tanh(tf.nn.conv1d(joined, random_array([3, 8, 8], 1), 1, "VALID"))
        return tf.nn.conv1d_transpose(hidden, random_array([3, 1, 8], 2), [1, 2 * tf.shape(x)[1], 1], 2, "SAME")

    return tf.function(step, input_signature=[tf.TensorSpec([1, None, 8], name="x")], autograph=False)
