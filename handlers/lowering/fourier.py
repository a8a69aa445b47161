"""Fourier transforms as matrices, and the short-time ones as a convolution and a transposed convolution.

`framing.py` proves where the frames come from and where they go. A transform without that proof is a matrix product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad_handlers.lowering import pairs
from tf2onnx_ctpad_handlers.lowering.framing import FrameFinder, Frames, fitted
from tf2onnx_ctpad_handlers.lowering.pairs import Pair, Tensor

LONGEST = 1 << 13  # The matrix of a real transform then takes 270 MB.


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
    return list(tf.split(framed(found, matrix), 2, -1))


def framed(found: Frames, matrix: Array) -> Tensor:
    """Return the product of each windowed frame with `matrix`, as a convolution of the signal."""
    filters = (found.window[:, None] * fitted(matrix.T, len(found.window)).T).astype(np.float32)[:, None]

    def convolve(batch: Tensor) -> Tensor:
        samples = tf.pad(tf.expand_dims(batch, 2), [[0, 0], [0, found.end_pad], [0, 0]])
        return tf.nn.conv1d(samples, filters, found.step, "VALID")

    return _batched(found.signal, 1, convolve)


def inverse(parts: list[Tensor], frames: Tensor, length: int, finder: FrameFinder) -> dict[str, Tensor]:
    """Return new tensors for the IRFFT `frames` of the spectra `parts`, and for the signal that they add up to."""
    spectra = tf.concat(parts, -1)
    dtype = spectra.dtype.as_numpy_dtype
    matrix = _inverse_matrix(length, parts[0].shape[-1])
    replaced = {frames.name: _times(spectra, matrix.astype(dtype))}
    found = finder.behind(frames, length) if dtype == np.float32 else None
    if found is None or len(found.window) < found.step:
        return replaced
    return replaced | {found.signal.name: overlapped(spectra, found, matrix)}


def overlapped(rows: Tensor, found: Frames, matrix: Array) -> Tensor:
    """Return the signal that the frames `rows @ matrix` add up to, as a transposed convolution."""
    filters = (fitted(matrix, len(found.window)) * found.window).astype(np.float32).T[:, None]

    def convolve(batch: Tensor) -> Tensor:
        count, size = (batch.shape[axis] or tf.shape(batch)[axis] for axis in (0, 1))
        wanted = [count, (size - 1) * found.step + len(filters), 1]
        return tf.squeeze(tf.nn.conv1d_transpose(batch, filters, wanted, found.step, "VALID"), 2)

    return _batched(rows, 2, convolve)


def fixed_basis(length: int, bins: int) -> list[Array]:
    """Return both parts of the DFT matrix, with a row for each sample."""
    spectra = np.fft.fft(np.eye(length))[:, :bins]
    return [spectra.real, spectra.imag]


def _basis(length: Any, is_half: bool, is_inverse: bool, dtype: Any) -> Pair:
    """Return the matrix of a transform, with a row for each of its inputs. A real signal needs half of the bins."""
    if not isinstance(length, int):
        # A longer axis then fails in the product, before its matrix could exhaust the memory. The limit is odd, so
        # that no longer axis has the same number of bins.
        length = tf.minimum(length, LONGEST + 1)
    bins = length // 2 + 1 if is_half else length
    if isinstance(length, int):
        parts, index, count = (
            [part.astype(dtype) for part in fixed_basis(length, bins)],
            np.arange(bins),
            np.array(length),
        )
    else:
        samples, index = tf.range(length), tf.range(bins)
        count = tf.reduce_max(samples) + 1  # This is `length`, but on the GPU, where the ranges are.
        steps = tf.expand_dims(samples, 1) * index
        steps -= tf.truncatediv(steps, count) * count  # No CUDA graph can hold a Mod by a computed number.
        angles = tf.cast(steps, dtype) * (2 * np.pi / tf.cast(count, dtype))
        parts = [tf.cos(angles), -tf.sin(angles)]
    if not is_inverse:
        return parts
    scale = 1 / tf.cast(count, dtype)
    if is_half:  # Each bin also stands for its mirror image, unless it is its own.
        scale *= 2 - tf.cast(tf.equal(index, 0) | tf.equal(2 * index, tf.cast(count, index.dtype)), dtype)
    return [tf.transpose(part * scale) for part in pairs.conjugate(parts)]


def along_last_axes(value: Pair, lengths: list[Any], is_real: bool, is_inverse: bool) -> Pair:
    """Transform along one axis for each of `lengths`. A real signal has half of its bins along the last axis."""
    dtype = value[0].dtype.as_numpy_dtype
    axes = range(-len(lengths), 0)
    for axis in axes if is_inverse else reversed(axes):
        length, is_half = lengths[axis], is_real and axis == -1
        basis = _basis(length, is_half, is_inverse, dtype)
        if is_real:  # The op leaves out what is beyond its length.
            needed = length // 2 + 1 if is_half and is_inverse else length
            value = [part[(..., slice(needed), *[slice(None)] * (-1 - axis))] for part in value]
        times = functools.partial(_times_along, axis)
        if is_half and is_inverse and len(value) == 2:
            return [times(value[0], basis[0]) - times(value[1], basis[1])]
        value = pairs.multiply(value, basis, times)
    return value


def _times_along(axis: int, value: Tensor, matrix: Tensor) -> Tensor:
    if axis == -1:
        return _times(value, matrix)
    if axis == -2:
        return tf.matmul(tf.transpose(matrix), value)
    swapped = [*range(value.shape.rank - 3), *(value.shape.rank - back for back in (2, 3, 1))]
    return tf.transpose(_times_along(-2, tf.transpose(value, swapped), matrix), swapped)
