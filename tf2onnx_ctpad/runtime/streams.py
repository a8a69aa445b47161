"""Feeding a model that `--stream` has made: any number of steps in, and only the real outputs back."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, helper

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.stream_record import KEEP, STEPS, StreamRecord
from tf2onnx_ctpad.runtime.bound_model import BoundModel
from tf2onnx_ctpad.runtime.runnable import InputSpec, fed_inputs


def with_length(values: Array, axis: int, length: int) -> Array:
    """Cut `values` along an axis, or add zeros to it."""
    values = values[(*[slice(None)] * axis, slice(length))]
    missing = length - values.shape[axis]
    return np.pad(values, [(0, missing * (index == axis)) for index in range(values.ndim)]) if missing else values


def as_one_call(record: StreamRecord, feed: Mapping[str, Array]) -> dict[str, Array]:
    """Return the feed for the first steps of a recording."""
    steps = min(record.steps, *(feed[name].shape[axis] for name, axis in record.inputs.items()))
    chunks = {name: with_length(feed[name], axis, record.steps) for name, axis in record.inputs.items()}
    return {**feed, **chunks, STEPS: np.array([steps], np.int64)}


def _require_to_fit(item: InputSpec, values: Array) -> None:
    shape = values.shape if item.shape is None else item.shape
    fits = values.ndim == len(shape) and all(size in (None, own) for size, own in zip(shape, values.shape, strict=True))
    if not fits or values.dtype.name != item.dtype.name:
        wanted = ", ".join("steps" if size is None else str(size) for size in shape)
        raise CtpadError(f"{item.name!r} must be {item.dtype} [{wanted}], not {values.dtype} {list(values.shape)}")


class Stream:
    def __init__(self, model: BoundModel, proto: ModelProto, record: StreamRecord) -> None:
        self._model, self._record = model, record
        types = {value.name: value.type.tensor_type for value in (*proto.graph.input, *proto.graph.output)}
        shapes = {name: [dim.dim_value for dim in own.shape.dim] for name, own in types.items()}

        def empty(name: str, axis: int) -> Array:
            dtype = helper.tensor_dtype_to_np_dtype(types[name].elem_type)
            return np.zeros([0 if index == axis else size for index, size in enumerate(shapes[name])], dtype)

        self._nothing = {own.name: empty(own.name, own.axis) for own in record.outputs}
        self._no_steps = {name: empty(name, axis) for name, axis in record.inputs.items()}
        self._inputs = {item.name: item for item in fed_inputs(proto)}
        self.reset()

    def reset(self) -> None:
        self._model.reset()
        self._pending = dict(self._no_steps)  # The steps that do not fill a call yet, and the other inputs.
        self._has_begun = False

    def push(self, feed: Mapping[str, ArrayLike]) -> dict[str, Array]:
        given, axes = {name: np.asarray(value) for name, value in feed.items()}, self._record.inputs
        # Nothing is kept of a call that fails, so that it can be repeated.
        if unknown := given.keys() - self._inputs.keys():
            raise CtpadError(f"the model has no input {unknown.pop()!r}. It takes: {', '.join(self._inputs)}")
        for name, item in self._inputs.items():
            if name in given:
                _require_to_fit(item, given[name])
            elif name in axes or not (item.optional or name in self._pending):
                raise CtpadError(f"the input {name!r} is missing")
        if len(lengths := {given[name].shape[axis] for name, axis in axes.items()}) > 1:
            raise CtpadError(f"the inputs {', '.join(axes)} must have the same number of steps")
        self._has_begun |= bool(lengths.pop())
        self._pending |= given | {
            name: np.concatenate([self._pending[name], given[name]], axis) for name, axis in axes.items()
        }
        name, axis = next(iter(axes.items()))
        return self._joined([self._call()[0] for _ in range(self._pending[name].shape[axis] // self._record.steps)])

    def flush(self) -> dict[str, Array]:
        pieces, is_over = [], not self._has_begun
        while not is_over:
            piece, is_over = self._call()
            pieces.append(piece)
        self.reset()
        return self._joined(pieces)

    def _call(self) -> tuple[dict[str, Array], bool]:
        """Return one call's real outputs, and whether all of them have ended."""
        record = self._record
        results = self._model.run(as_one_call(record, self._pending))
        for name, axis in record.inputs.items():
            self._pending[name] = self._pending[name][(*[slice(None)] * axis, slice(record.steps, None))]
        pairs = list(zip(record.outputs, results[KEEP].tolist(), strict=True))
        kept = {own.name: results[own.name][(*[slice(None)] * own.axis, slice(*bounds))] for own, bounds in pairs}
        return kept, all(end < own.steps for own, (_, end) in pairs)

    def _joined(self, pieces: list[dict[str, Array]]) -> dict[str, Array]:
        return {
            own.name: np.concatenate([self._nothing[own.name], *(piece[own.name] for piece in pieces)], own.axis)
            for own in self._record.outputs
        }

    def whole(self, feed: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the offline outputs of one recording."""
        self.reset()
        return self._joined([self.push(feed), self.flush()])
