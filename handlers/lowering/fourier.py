"""Real Fourier transforms as matrices, and the short-time ones as a convolution and a transposed convolution.

`framing.py` proves where the frames come from and where they go. A transform without that proof is a matrix product.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad_handlers.lowering.framing import FrameFinder, Tensor, fitted


def _forward_matrix(length: int) -> Array:
    """Return the DFT matrix, with a row for each sample, and columns for the real and then the imaginary parts."""
    spectra = np.fft.rfft(np.eye(length))
    return np.concatenate([spectra.real, spectra.imag], 1)


def _inverse_matrix(length: int, bins: int) -> Array:
    basis = np.eye(bins)
    return np.concatenate([np.fft.irfft(basis, length), np.fft.irfft(1j * basis, length)])


def _batched(value: Tensor, kept: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function`, which takes one batch axis and `kept` more, under any number of leading axes."""
    leading = value.shape.rank - kept
    if leading == 1:
        return function(value)
    if leading == 0:
        return tf.squeeze(function(tf.expand_dims(value, 0)), 0)

    def sizes(tensor: Tensor) -> list[Any]:
        return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]

    result = function(tf.reshape(value, [-1, *sizes(value)[leading:]]))
    return tf.reshape(result, [*sizes(value)[:leading], *sizes(result)[1:]])


def _times(value: Tensor, matrix: Array) -> Tensor:
    return tf.matmul(value, matrix) if value.shape.rank > 1 else tf.squeeze(tf.matmul(value[None], matrix), 0)


def forward(frames: Tensor, length: int, finder: FrameFinder) -> list[Tensor]:
    matrix = _forward_matrix(length)
    dtype = frames.dtype.as_numpy_dtype
    found = finder.before(frames) if frames.dtype == tf.float32 else None
    if found is None:
        if frames.shape[-1] != length:
            frames = frames[..., :length]
        return list(tf.split(_times(frames, matrix.astype(dtype)), 2, -1))
    filters = (found.window[:, None] * fitted(matrix.T, len(found.window)).T).astype(dtype)[:, None]

    def convolve(batch: Tensor) -> Tensor:
        samples = tf.pad(tf.expand_dims(batch, 2), [[0, 0], [0, found.end_pad], [0, 0]])
        return tf.nn.conv1d(samples, filters, found.step, "VALID")

    return list(tf.split(_batched(found.signal, 1, convolve), 2, -1))


def inverse(parts: list[Tensor], frames: Tensor, length: int, finder: FrameFinder) -> dict[str, Tensor]:
    """Return new tensors for the IRFFT `frames` of the spectra `parts`, and for the signal that they add up to."""
    spectra = tf.concat(parts, -1)
    dtype = spectra.dtype.as_numpy_dtype
    matrix = _inverse_matrix(length, parts[0].shape[-1])
    replaced = {frames.name: _times(spectra, matrix.astype(dtype))}
    found = finder.behind(frames, length) if dtype == np.float32 else None
    if found is None or len(found.window) < found.step:
        return replaced
    filters = (fitted(matrix, len(found.window)) * found.window).astype(dtype).T[:, None]

    def convolve(batch: Tensor) -> Tensor:
        count, size = (batch.shape[axis] or tf.shape(batch)[axis] for axis in (0, 1))
        wanted = [count, (size - 1) * found.step + len(filters), 1]
        return tf.squeeze(tf.nn.conv1d_transpose(batch, filters, wanted, found.step, "VALID"), 2)

    return replaced | {found.signal.name: _batched(spectra, 2, convolve)}
