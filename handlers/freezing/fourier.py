"""Real Fourier transforms as matrices, and the short-time ones as a convolution and a transposed convolution.

TensorFlow cuts frames, and adds them up again, with some thirty nodes of index arithmetic in several spellings. So the
nodes are only used to guess the frame's length and step. The guess is then proved by running them: on the one shape if
that is fixed, or else on several lengths around a whole number of steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.graph.nodes import Array

Tensor = Any
Probe = Callable[[Tensor, Array, Tensor], Array | None]  # the value of the last tensor when the first is given one

_LINEAR = ("Identity", "Mul", "Pad", "PadV2", "Reshape", "StridedSlice", "Transpose", "GatherV2", "Sum")
_LONGEST_CHAIN = 16


def _forward_matrix(length: int) -> Array:
    """[samples, real parts and then imaginary parts]."""
    spectra = np.fft.rfft(np.eye(length))
    return np.concatenate([spectra.real, spectra.imag], 1)


def _inverse_matrix(length: int, bins: int) -> Array:
    basis = np.eye(bins)
    return np.concatenate([np.fft.irfft(basis, length), np.fft.irfft(1j * basis, length)])


def _fitted(values: Array, length: int) -> Array:
    """Cut, or padded with zeros, along the last axis."""
    missing = max(length - values.shape[-1], 0)
    return np.pad(values[..., :length], [(0, 0)] * (values.ndim - 1) + [(0, missing)])


def _noise(tensor: Tensor, axis: int, size: int) -> Array:
    """`size` is for `axis`, if that is dynamic."""
    shape = [2 if known is None else known for known in tensor.shape]
    shape[axis] = tensor.shape[axis] or size
    return np.random.default_rng(size).uniform(1, 2, shape).astype(tensor.dtype.as_numpy_dtype)


def _agree(actual: Array | None, expected: Array) -> bool:
    return actual is not None and actual.shape == expected.shape and np.allclose(actual, expected, 1e-5, 1e-6)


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


def forward(frames: Tensor, length: int, probe: Probe) -> list[Tensor]:
    """The real and imaginary parts of the RFFT of `frames`."""
    matrix = _forward_matrix(length)
    dtype = frames.dtype.as_numpy_dtype
    for signal, step, window, end_pad in _framings(frames, probe) if frames.dtype == tf.float32 else ():
        filters = (window[:, None] * _fitted(matrix.T, len(window)).T).astype(dtype)[:, None]

        def convolve(batch: Tensor, filters: Array = filters, step: int = step, end_pad: int = end_pad) -> Tensor:
            samples = tf.pad(tf.expand_dims(batch, 2), [[0, 0], [0, end_pad], [0, 0]])
            return tf.nn.conv1d(samples, filters, step, "VALID")

        return list(tf.split(_batched(signal, 1, convolve), 2, -1))
    if frames.shape[-1] != length:
        frames = frames[..., :length]
    return list(tf.split(_times(frames, matrix.astype(dtype)), 2, -1))


def _times(value: Tensor, matrix: Array) -> Tensor:
    return tf.matmul(value, matrix) if value.shape.rank > 1 else tf.squeeze(tf.matmul(value[None], matrix), 0)


def _data_input(op: Any) -> Tensor:
    return max(op.inputs, key=lambda tensor: tensor.shape.rank or 0) if op.type == "Mul" else op.inputs[0]


def _framings(windowed: Tensor, probe: Probe) -> Iterator[tuple[Tensor, int, Array, int]]:
    """The signal that `windowed` are the frames of, if they are: with the step, the window, and the zeros added."""
    chain = [windowed]
    while chain[-1].op.type in _LINEAR and len(chain) < _LONGEST_CHAIN:
        chain.append(_data_input(chain[-1].op))
    gather = next((index for index, tensor in enumerate(chain) if tensor.op.type == "GatherV2"), None)
    if not gather or not windowed.shape.rank or chain[gather - 1].shape.rank != windowed.shape.rank:
        return
    frames = chain[gather - 1]
    length = frames.shape[-1]
    signals = [tensor for tensor in chain[gather + 1 :] if tensor.shape.rank == windowed.shape.rank - 1]
    for signal in signals[1:3] + signals[:1] if length else ():  # the first is only cut to a whole number of parts
        example = _noise(signal, -1, 16 * length)
        positions = probe(
            signal, np.broadcast_to(np.arange(example.shape[-1], dtype=np.float32), example.shape), frames
        )
        weighted = probe(signal, np.ones_like(example), windowed)
        if positions is None or weighted is None or not positions.size or example.shape[-1] < length:
            continue
        starts = positions.reshape(-1, *positions.shape[-2:])[0, :, 0]
        step = int(starts[1] - starts[0]) if len(starts) > 1 else length
        window = _fitted(weighted.reshape(-1, weighted.shape[-1])[0], length)
        for end_pad in (0, length - 1) if step > 0 else ():
            if _is_framing(signal, windowed, step, window, end_pad, probe):
                yield signal, step, window, end_pad


def _is_framing(signal: Tensor, windowed: Tensor, step: int, window: Array, end_pad: int, probe: Probe) -> bool:
    length = len(window)
    for size in (length, length + step - 1, length + step, length + 3 * step + 1, 5 * step + length * 2):
        x = _noise(signal, -1, size)
        cut = np.lib.stride_tricks.sliding_window_view(_fitted(x, x.shape[-1] + end_pad), length, -1)[..., ::step, :]
        actual = probe(signal, x, windowed)
        if actual is None or not _agree(actual, _fitted(cut * window, actual.shape[-1])):
            return False
    return True


def inverse(parts: list[Tensor], frames: Tensor, length: int, probe: Probe) -> dict[str, Tensor]:
    """New tensors for the IRFFT `frames` of the spectra `parts`, and for the signal that they add up to, if any."""
    spectra = tf.concat(parts, -1)
    dtype = spectra.dtype.as_numpy_dtype
    matrix = _inverse_matrix(length, parts[0].shape[-1])
    replaced = {frames.name: _times(spectra, matrix.astype(dtype))}
    for signal, step, window in _overlaps(frames, probe) if dtype == np.float32 else ():
        filters = (_fitted(matrix, len(window)) * window).astype(dtype).T[:, None]

        def convolve(batch: Tensor, filters: Array = filters, step: int = step) -> Tensor:
            count, size = (batch.shape[axis] or tf.shape(batch)[axis] for axis in (0, 1))
            wanted = [count, (size - 1) * step + len(filters), 1]
            return tf.squeeze(tf.nn.conv1d_transpose(batch, filters, wanted, step, "VALID"), 2)

        return replaced | {signal.name: _batched(spectra, 2, convolve)}
    return replaced


def _overlaps(frames: Tensor, probe: Probe) -> Iterator[tuple[Tensor, int, Array]]:
    """The signal that `frames` are added up to, if they are: with the step and the window."""
    chain = [frames]
    while len(chain) < _LONGEST_CHAIN and (frames.shape.rank or 0) > 1:
        readers = [op for op in chain[-1].consumers() if op.type != "Shape"]
        if len(readers) != 1 or readers[0].type not in _LINEAR or _data_input(readers[0]) is not chain[-1]:
            break
        chain.append(readers[0].outputs[0])
    first = next((index for index, tensor in enumerate(chain) if tensor.shape.rank == frames.shape.rank - 1), None)
    if first is None:
        return
    example = _noise(frames, -2, 3)
    segments = probe(frames, example, chain[first - 1])  # each is one step long
    if segments is None:
        return
    step = segments.shape[-1]
    impulse = np.zeros_like(example)
    impulse[..., 0, :] = 1
    for signal in chain[first : first + 2][::-1]:  # the second cuts the padding off
        response = probe(frames, impulse, signal)
        length = 0 if response is None else response.shape[-1] - step * (example.shape[-2] - 1)
        if response is not None and length > 0:
            window = response.reshape(-1, response.shape[-1])[0, :length]
            if all(_is_overlap(frames, signal, step, window, count, probe) for count in (1, 2, 7)):
                yield signal, step, window


def _is_overlap(frames: Tensor, signal: Tensor, step: int, window: Array, count: int, probe: Probe) -> bool:
    x = _noise(frames, -2, count)
    expected = np.zeros((*x.shape[:-2], step * (x.shape[-2] - 1) + len(window)))
    for index in range(x.shape[-2]):
        expected[..., index * step : index * step + len(window)] += _fitted(x[..., index, :], len(window)) * window
    return _agree(probe(frames, x, signal), expected)
