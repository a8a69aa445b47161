"""Tensors as streams, and the delay lines that give a node the stretch of one that it needs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from tf2onnx_ctpad.common.constants import STATE_PREFIX, STATE_SUFFIX
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.stream_record import STEPS
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.passes.lower.streaming.clock import Clock
from tf2onnx_ctpad.receptive_field.following import Trace
from tf2onnx_ctpad.receptive_field.stencils import Obstacle
from tf2onnx_ctpad.receptive_field.tracks import ratio_of
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.traits import PRODUCTS, SELECTING, Kind

_SHORT = (TensorProto.BOOL, TensorProto.INT8, TensorProto.INT16, TensorProto.UINT16)
_TAME = ("Add", "Sub", "Mul", "Relu", "LeakyRelu", "PRelu", "Elu", "Tanh", "Sigmoid", "Sin", "BatchNormalization")


@dataclass(frozen=True)
class Padding:
    """A Pad along time, which is left to whatever reads it. A window behind it then needs no further delay."""

    mode: bytes
    before: int
    after: int
    size: Size  # of the tensor without it
    value: str = ""  # The constant to pad with. Empty means 0.


@dataclass(frozen=True)
class Signal:
    """In call c, `chunk` holds the elements of the offline tensor `name` from `c * per_call - delay` on.

    Those that lie outside it are arbitrary, and may be NaN.
    """

    name: str
    chunk: str
    delay: int
    padding: Padding | None = None


def _finite_on_silence(trace: Trace) -> set[str]:
    """Return the float32 tensors that are finite outside the recording too. A logarithm or a quotient may not be."""
    finite = trace.root.inputs & trace.tracks.keys()
    for node in (Node(trace.root, proto) for proto in trace.root.nodes):
        is_tame = node.is_op(*_TAME) or node.is_kind(*PRODUCTS, *SELECTING, Kind.SPLIT, Kind.CONCAT)
        operands = (name for name in node.inputs[: 1 if node.is_kind(*SELECTING, Kind.SPLIT) else None] if name)
        if is_tame and all(
            name in finite or (name.is_constant and np.isfinite(np.asarray(name.constant)).all()) for name in operands
        ):
            finite.update(node.outputs)
    return {name for name in finite if trace.root.dtype(name) == TensorProto.FLOAT}


class Signals:
    def __init__(self, trace: Trace, steps: int, build: Builder) -> None:
        self.trace, self.build, self._steps = trace, build, steps
        self.first_values: dict[str, Array] = {}
        self._lines: dict[str, tuple[str, dict[tuple[int, int], str]]] = {}  # by chunk: its tensor, and the stretches
        self._zeroed: dict[Signal, str] = {}
        self._finite = _finite_on_silence(trace)
        calls, length = (self.state([1], TensorProto.INT64, role) for role in ("calls", "length"))
        self.carry(calls, build.op("Add", calls, build.integers([1])))
        self.carry(length, total := build.op("Add", length, STEPS))
        self.clock = Clock(build, trace, steps, calls, total)

    def state(self, shape: list[int], dtype: int, role: str = "") -> str:
        name = f"{STATE_PREFIX}stream.{role or len(self.first_values)}"
        self.first_values[name] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(dtype))
        return name

    def carry(self, state: str, value: str) -> None:
        self.build.op("Identity", value)
        self.build.finish(state + STATE_SUFFIX)

    def per_call(self, name: str) -> int:
        return int(self._steps * self.trace.tracks[name].rate)

    def shape(self, name: str, length: int | None = None) -> list[int]:
        """Return the shape of a chunk of the offline tensor `name`."""
        track, sizes = self.trace.tracks[name], self.trace.shape(name)
        sizes = [*sizes]
        factor = ratio_of(track.size, sizes[track.axis]) or 1
        sizes[track.axis] = Size(int(factor) * (self.per_call(name) if length is None else length))
        if any(size.terms for size in sizes):
            raise Obstacle("has a size that could not be followed")
        return [size.constant for size in sizes]

    def dtype(self, name: str) -> int:
        if not (dtype := self.trace.root.dtype(name)):
            raise Obstacle("has a type that is not known")
        return dtype

    def ready(self, x: Signal, first_read: int = 0) -> int:
        """Return the least delay at which `x` is final, for a node whose first result reads it up to `first_read`."""
        per_call, padding = self.per_call(x.name), x.padding
        delay = max(x.delay, self.clock.shortfall(self.trace.tracks[x.name].size, per_call))
        if padding is None:
            return delay
        reach = padding.before * {b"reflect": 2, b"edge": 1}.get(padding.mode, 0)  # Its first element comes from there.
        return max(delay, self.clock.shortfall(padding.size, per_call) - padding.before) + max(reach - first_read, 0)

    def earliest(self, x: Signal) -> int:
        """Return the least delay for a node that reads one element at a time."""
        return max(self.ready(x) if x.padding else x.delay, 0)

    def delayed(self, x: Signal, delay: int) -> str:
        return self.read(x, delay, self.per_call(x.name))

    def read(self, x: Signal, lag: int, length: int) -> str:
        """Return `length` elements of `x`, from `lag` before this call's first on."""
        padding = x.padding
        if padding and padding.mode != b"constant":
            return self._mirrored(x, padding, lag, length)
        value = self._history(x, lag, length)
        if padding:
            inside = self.clock.inside(
                padding.size, self.per_call(x.name), lag + padding.before, length, self._trailing(x)
            )
            return self.where(x.name, inside, value, padding.value or self.build.number(0, self.dtype(x.name)))
        return value

    def inside(self, x: Signal, lag: int, length: int, dtype: int = TensorProto.BOOL) -> str:
        size = self.trace.tracks[x.name].size
        return self.clock.inside(size, self.per_call(x.name), lag, length, self._trailing(x), dtype)

    def read_padded(self, x: Signal, lag: int, length: int, filling: float = 0) -> str:
        """Read with `filling` outside the offline tensor, and not what earlier layers have made of silence."""
        if x.padding or filling or self.ready(x) > x.delay:
            return self._masked(x, self.read(x, lag, length), lag, length, filling)
        if x not in self._zeroed:  # All its readers then share one mask, and one delay line.
            self._zeroed[x] = self._masked(x, x.chunk, x.delay, self.per_call(x.name), 0)
        return self.read(replace(x, chunk=self._zeroed[x]), lag, length)

    def _masked(self, x: Signal, value: str, lag: int, length: int, filling: float) -> str:
        dtype = self.dtype(x.name)
        if not filling and x.name in self._finite:  # On the CPU, a product is faster than a Where.
            return self.build.op("Mul", value, self.inside(x, lag, length, dtype))
        return self.where(x.name, self.inside(x, lag, length), value, self.build.number(filling, dtype))

    def where(self, name: str, condition: str, *values: str) -> str:
        """Choose between values of the type of `name`. Where has no kernel for booleans and short integers."""
        build, dtype = self.build, self.dtype(name)
        if dtype not in _SHORT:
            return build.op("Where", condition, *values)
        return build.cast(build.op("Where", condition, *(build.cast(own, TensorProto.INT32) for own in values)), dtype)

    def _trailing(self, x: Signal) -> int:
        return len(self.trace.shape(x.name)) - 1 - self.trace.tracks[x.name].axis

    def _history(self, x: Signal, lag: int, length: int) -> str:
        per_call, kept = self.per_call(x.name), lag - x.delay
        assert kept >= length - per_call  # It is negative where a stride passes over the first elements.
        if not kept and length == per_call:
            return x.chunk
        if self.trace.tracks[x.name].is_merged:
            raise Obstacle("needs a delay where time is flattened into another axis")
        _, wanted = self._lines.setdefault(x.chunk, (x.name, {}))
        return wanted.setdefault((kept, length), self.build.name("stretch"))

    def finish(self) -> None:
        """Give each tensor one delay line, as long as its readers need."""
        build = self.build
        for chunk, (name, wanted) in self._lines.items():
            most, per_call, axis = (
                max(0, *(kept for kept, _ in wanted)),
                self.per_call(name),
                self.trace.tracks[name].axis,
            )
            if most:
                state = self.state(self.shape(name, most), self.dtype(name))
                chunk = build.op("Concat", state, chunk, axis=axis)
                self.carry(state, build.slice(chunk, [per_call], [per_call + most], [axis]))
            for (kept, length), stretch in wanted.items():
                build.slice(chunk, [most - kept], [most - kept + length], [axis])  # Constant folding drops a whole one.
                build.finish(stretch)
        self.clock.finish()

    def _mirrored(self, x: Signal, padding: Padding, lag: int, length: int) -> str:
        build, clock, per_call = self.build, self.clock, self.per_call(x.name)
        back = lag + 2 * max(padding.after, 0)
        whole = back - x.delay + per_call
        places = clock.positions(per_call, lag + padding.before, length)
        last = build.op("Sub", clock.size(padding.size), build.integers([1]))
        if padding.mode == b"reflect":
            places = build.op("Sub", last, build.op("Abs", build.op("Sub", last, build.op("Abs", places))))
        else:
            places = clock.clamped(places, last)
        offsets = build.op("Sub", places, clock.positions(per_call, back + padding.before, 1))
        indices = clock.clamped(offsets, build.integers([whole - 1]))
        return build.op("Gather", self._history(x, back, whole), indices, axis=self.trace.tracks[x.name].axis)
