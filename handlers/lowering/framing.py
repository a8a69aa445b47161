"""Recognising `tf.signal.frame` before a Fourier transform, and `tf.signal.overlap_and_add` behind its inverse.

Both are proved by their ops, their constants and their symbolic sizes. Any other op among them, such as a gate or a
slice of the user's, ends the match, and the transform then becomes a matrix product between the original ops.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, maximum
from tf2onnx_ctpad_handlers.lowering.pairs import Tensor
from tf2onnx_ctpad_handlers.lowering.tensor_sizes import TensorSizes
from tf2onnx_ctpad_handlers.matching.context import log_near_miss


class _NoMatch(Exception):
    """The ops are not those of tf.signal."""


@dataclass(frozen=True)
class Frames:
    """Frame `i` is `signal[..., i * step :][..., : len(window)] * window`, or is added to those samples."""

    signal: Tensor
    step: int
    window: Array
    end_pad: int = 0  # This many zeros are first added to the signal.


def fitted(values: Array, length: int) -> Array:
    """Return `values`, cut or padded with zeros along the last axis."""
    missing = max(length - values.shape[-1], 0)
    return np.pad(values[..., :length], [(0, 0)] * (values.ndim - 1) + [(0, missing)])


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _skip_identities(tensor: Tensor) -> Tensor:
    while tensor.op.type in ("Identity", "Snapshot"):
        tensor = tensor.op.inputs[0]
    return tensor


def _producer(tensor: Tensor, *op_types: str) -> Any:
    op = _skip_identities(tensor).op
    _require(op.type in op_types)
    return op


def _readers(tensor: Tensor) -> Iterator[Any]:
    for op in tensor.consumers():
        yield from _readers(op.outputs[0]) if op.type == "Identity" else [op]


def _only_reader(tensor: Tensor, op_type: str) -> Any:
    found = [op for op in _readers(tensor) if op.type == op_type]
    _require(len(found) == 1)
    return found[0]


class FrameFinder:
    def __init__(self, graph: Any, weights: Mapping[str, Array]) -> None:
        """`weights` are the values of the placeholders that stand for large constants."""
        self._sizes = TensorSizes(graph)
        self._weights = weights

    def before(self, windowed: Tensor) -> Frames | None:
        """Return the signal that `windowed` holds the frames of, if that can be proved."""
        try:
            steps = []
            frames = _skip_identities(windowed)
            while frames.op.type in ("Mul", "Pad", "StridedSlice"):
                steps.append(frames.op)
                frames = _skip_identities(self._data_input(frames.op))
            signal, step, length, end_pad = self._framing(frames)
            window = np.ones(length)
            for op in reversed(steps):
                window = self._windowed(op, window)
            return Frames(signal, step, fitted(window, length), end_pad)
        except _NoMatch:
            log_near_miss(
                "the frames of an STFT", windowed.op.name, "it is not proved to be tf.signal.frame and a window"
            )
            return None

    def behind(self, frames: Tensor, length: int) -> Frames | None:
        """Return the signal that `frames`, of `length` samples each, are added up to, if that can be proved."""
        return self._behind(frames, np.ones(length))

    def _behind(self, frames: Tensor, window: Array) -> Frames | None:
        for op in _readers(frames):
            try:
                return Frames(*self._overlap(op, len(window)), window)
            except _NoMatch:
                pass
            try:
                _require(_skip_identities(self._data_input(op)) is frames)
                if found := self._behind(op.outputs[0], self._windowed(op, window)):
                    return found
            except _NoMatch:
                pass
        return None

    def _constant(self, tensor: Tensor) -> Array | None:
        op = _skip_identities(tensor).op
        return tf.make_ndarray(op.get_attr("value")) if op.type == "Const" else self._weights.get(op.name)

    def _shape(self, tensor: Tensor) -> list[Size]:
        shape = self._sizes.shape(tensor.name)
        _require(shape)
        return list(shape or ())

    def _values(self, tensor: Tensor) -> list[Size]:
        values = self._sizes.values(tensor.name)
        _require(values is not None)
        return list(np.ravel(np.asarray(values)))

    def _data_input(self, op: Any) -> Tensor:
        return op.inputs[int(op.type == "Mul" and self._constant(op.inputs[0]) is not None)]

    def _prefix(self, op: Any, shape: Sequence[Size]) -> list[Size]:
        """Return the end of each axis of a StridedSlice that starts every axis at 0."""
        masks = {name: op.get_attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
        _require(not masks["new_axis"] and not masks["shrink_axis"])
        bounds = list(zip(*map(self._values, op.inputs[1:]), strict=True))
        ends: list[Size] = []
        for index, (begin, end, stride) in enumerate(bounds):
            if masks["ellipsis"] >> index & 1:
                ends += shape[len(ends) : len(ends) + len(shape) - len(bounds) + 1]
            else:
                _require(stride == ONE and (begin == ZERO or masks["begin"] >> index & 1))
                ends.append(shape[len(ends)] if masks["end"] >> index & 1 else end)
        return [*ends, *shape[len(ends) :]]

    def _end_pads(self, op: Any, count: int) -> list[Size]:
        """Return the zeros that a Pad adds behind its last `count` axes, if it adds nothing else."""
        widths = self._values(op.inputs[1])
        _require(op.type == "Pad" or np.array_equal(np.asarray(self._constant(op.inputs[2])), 0))
        _require(set(widths[::2] + widths[1::2][:-count]) == {ZERO})
        return widths[1::2][-count:]

    def _windowed(self, op: Any, window: Array) -> Array:
        """Return `window` after an op that scales, pads or cuts every frame alike."""
        _require(op.type in ("Mul", "Pad", "StridedSlice"))
        data = self._data_input(op)
        if op.type == "Mul":
            factor = self._constant(op.inputs[int(data is op.inputs[0])])
            _require(factor is not None and factor.ndim <= (data.shape.rank or 0))
            factor = np.asarray(factor)
            _require(factor.size == 1 or factor.size == factor.shape[-1] == len(window))
            return np.asarray(window * factor.ravel())
        if op.type == "Pad":
            added = self._end_pads(op, 1)[0].value
            _require(added is not None)
            return fitted(window, len(window) + (added or 0))
        shape = self._shape(data)
        *outer, end = self._prefix(op, shape)
        _require(outer == shape[:-1] and end.value is not None)
        return window[: end.value]

    def _framing(self, frames: Tensor) -> tuple[Tensor, int, int, int]:
        """Return the signal, the step, the frames' length and the end pad.

        TensorFlow splits the signal into parts that divide both the step and the length, and gathers those.
        """
        joining = _producer(frames, "Reshape")
        gather = _producer(joining.inputs[0], "GatherV2")
        splitting = _producer(gather.inputs[0], "Reshape")
        signal = _skip_identities(splitting.inputs[0])
        target = self._values(splitting.inputs[1])
        _require(len(target) >= 2 and target[-1].value and not gather.get_attr("batch_dims"))
        outer, part = target[:-2], target[-1].constant
        _require(self._values(gather.inputs[2]) in ([Size(len(outer))], [Size(-2)]))
        count, hop, parts = self._selector(gather.inputs[1])
        step, length = hop * part, parts * part
        _require(step > 0 and part > 0 and self._values(joining.inputs[1]) == [*outer, count, Size(length)])

        # TensorFlow cuts the signal to a whole number of parts, but a slice of the user's looks just like that.
        candidates = [signal]
        if signal.op.type == "StridedSlice":
            whole = signal.op.inputs[0]
            shape = self._shape(whole)
            parts_end = shape[-1] // part * part
            if self._is_prefix(signal.op, shape, [*shape[:-1], parts_end]):
                candidates.insert(0, whole)
        for candidate in candidates:
            *leading, samples = self._shape(candidate)
            fitting = (samples - length) // step + 1
            if leading == outer and count in (fitting, maximum(ZERO, fitting)):
                return candidate, step, length, 0
        return self._before_end_pad(candidates[0], outer, count, step, length), step, length, length - 1

    def _is_prefix(self, op: Any, shape: Sequence[Size], ends: Sequence[Size]) -> bool:
        try:
            return self._prefix(op, shape) == list(ends)
        except _NoMatch:
            return False

    def _before_end_pad(self, padded: Tensor, outer: list[Size], count: Size, step: int, length: int) -> Tensor:
        """With `pad_end`, a frame starts at every step that lies inside the signal."""
        pad = _producer(padded, "Pad", "PadV2")
        self._end_pads(pad, 1)
        *leading, samples = self._shape(pad.inputs[0])
        _require(leading == outer and count == -(-samples // step))
        return pad.inputs[0]

    def _selector(self, indices: Tensor) -> tuple[Size, int, int]:
        """For indices[i, j] = i * hop + j, return the number of rows, the hop and the number of columns."""
        table = self._constant(indices)
        if table is not None:
            _require(table.ndim == 2 and table.size)
            rows, columns = table.shape
            hop = int(table[1, 0]) if rows > 1 else columns
            _require(np.array_equal(table, np.arange(rows)[:, None] * hop + np.arange(columns)))
            return Size(rows), hop, columns
        columns = hop = 1
        op = _skip_identities(indices).op
        if op.type in ("Add", "AddV2"):
            offsets, op = self._constant_and_other(op)
            columns = offsets.size
            _require(offsets.ndim <= 2 and np.array_equal(np.atleast_2d(offsets), [np.arange(columns)]))
        _require(op.type == "Reshape" and self._values(op.inputs[1])[1:] == [ONE])
        op = _skip_identities(op.inputs[0]).op
        if op.type == "Mul":
            factor, op = self._constant_and_other(op)
            _require(factor.ndim == 0)
            hop = int(factor)
        _require(op.type == "Range")
        (start,), (count,), (delta,) = map(self._values, op.inputs)
        _require((start, delta) == (ZERO, ONE))
        return count, hop, columns

    def _constant_and_other(self, op: Any) -> tuple[Array, Any]:
        for constant, other in (op.inputs, op.inputs[::-1]):
            if (value := self._constant(constant)) is not None:
                return value, _skip_identities(other).op
        raise _NoMatch

    def _overlap(self, first: Any, length: int) -> tuple[Tensor, int]:
        """Return the signal and the step of the overlap-add that starts with the op `first`.

        TensorFlow pads each frame to whole steps, lays the steps out so that each row is shifted by one, and sums.
        """
        _require(first.type in ("Reshape", "Pad"))
        shape = self._shape(first.inputs[0])
        _require(len(shape) >= 2)
        *outer, count, _ = shape
        if first.type == "Reshape":  # The frames do not overlap.
            _require(self._values(first.inputs[1]) == [*outer, count * length])
            return first.outputs[0], length

        def reshaped(tensor: Tensor, *inner: Size) -> Tensor:
            op = _only_reader(tensor, "Reshape")
            _require(self._values(op.inputs[1]) == [*outer, *inner])
            return op.outputs[0]

        segments, added = self._end_pads(first, 2)
        _require(segments.value and added.value is not None and (length + added.constant) % segments.constant == 0)
        step = Size((length + added.constant) // segments.constant)
        rows = count + segments
        axis = len(outer)
        swap = _only_reader(reshaped(first.outputs[0], rows, segments, step), "Transpose")
        _require(self._values(swap.inputs[1]) == list(map(Size, [*range(axis), axis + 1, axis, axis + 2])))
        shift = _only_reader(reshaped(swap.outputs[0], rows * segments, step), "StridedSlice")
        _require(self._is_prefix(shift, [*outer, rows * segments, step], [*outer, (rows - ONE) * segments, step]))
        total = _only_reader(reshaped(shift.outputs[0], segments, rows - ONE, step), "Sum")
        _require(self._values(total.inputs[1]) in ([Size(-3)], [Size(axis)]))
        signal = reshaped(total.outputs[0], (rows - ONE) * step)
        whole, wanted = ([*outer, size] for size in ((rows - ONE) * step, (count - ONE) * step + Size(length)))
        cuts = [op for op in _readers(signal) if op.type == "StridedSlice" and self._is_prefix(op, whole, wanted)]
        _require(cuts or whole == wanted)  # A slice that cuts nothing may have been dropped.
        return cuts[0].outputs[0] if cuts else signal, step.constant
