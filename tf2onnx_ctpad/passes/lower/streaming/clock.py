"""Where a stream stands: the nodes that tell which of a call's elements lie inside the recording."""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.receptive_field.following import Trace
from tf2onnx_ctpad.receptive_field.tracks import N, with_periods
from tf2onnx_ctpad.shapes.expressions import Size, symbol

_LIFT = 1 << 16  # ONNX's Div rounds toward zero, and a size is negative until enough has come.


class Clock:
    """`calls` counts the earlier calls, and `length` the real steps with those of this one. Each is an int64 [1]."""

    def __init__(self, build: Builder, trace: Trace, steps: int, calls: str, length: str) -> None:
        self._build, self._trace, self._steps, self.calls = build, trace, steps, calls
        self._masks: dict[tuple[int, Size, int, int], dict[tuple[int, int], str]] = defaultdict(dict)
        self._sizes: dict[Size, str] = {}
        period, remainder = trace.period, trace.least % trace.period
        periods = build.op("Add", length, build.integers([period - 1 - remainder]))
        self._sizes[N] = length if period == 1 else build.op("Div", periods, build.integers([period]))

    def size(self, size: Size) -> str:
        """Return a tensor's offline size, if the recording were to end with the steps that have come."""
        return self._emit(with_periods(size, N - self._trace.least // self._trace.period))

    def shortfall(self, size: Size, per_call: int) -> int:
        """Return how many of a tensor's last elements could still be cut off by the end of the recording."""
        trace, calls = self._trace, self._trace.least
        periods = -((trace.least - calls * self._steps) // trace.period)
        return calls * per_call - with_periods(size, Size(periods)).constant

    def _emit(self, size: Size) -> str:
        build = self._build
        if size not in self._sizes:
            if size.constant or len(size.terms) > 1 or size.terms[0][1] != 1:
                terms = [(self._emit(symbol(unknown)), count) for (unknown,), count in size.terms]
                parts = [
                    name if count == 1 else build.op("Mul", name, build.integers([count])) for name, count in terms
                ]
                parts += [build.integers([size.constant])] * bool(size.constant)
                self._sizes[size] = functools.reduce(functools.partial(build.op, "Add"), parts)
            else:
                dividend, divisor = size.unknowns[0].operands
                lifted = build.op("Div", self._emit(dividend + divisor * _LIFT), build.integers([divisor.constant]))
                self._sizes[size] = build.op("Sub", lifted, build.integers([_LIFT]))
        return self._sizes[size]

    def positions(self, per_call: int, lag: int, length: int, trailing: int = 0) -> str:
        """Return the offline indices of `length` elements, of which the first lies `lag` before this call's."""
        offsets = np.arange(-lag, length - lag, dtype=np.int64).reshape(-1, *[1] * trailing)
        start = self._build.op("Mul", self.calls, self._build.integers([per_call]))
        return self._build.op("Add", self._build.constant(offsets), start)

    def inside(
        self, size: Size, per_call: int, lag: int, length: int, trailing: int, dtype: int = TensorProto.BOOL
    ) -> str:
        """Return a mask of those elements. All that belong to one size are cut from one, which `finish` makes."""
        wanted = self._masks[per_call, size, trailing, dtype]
        return wanted.setdefault((lag, length), self._build.name("inside"))

    def finish(self) -> None:
        build = self._build
        for (per_call, size, trailing, dtype), wanted in self._masks.items():
            most_lag, end = max(lag for lag, _ in wanted), max(length - lag for lag, length in wanted)
            places = self.positions(per_call, most_lag, most_lag + end, trailing)
            mask = build.op(
                "And", build.op("Greater", places, build.integers([-1])), build.op("Less", places, self.size(size))
            )
            mask = mask if dtype == TensorProto.BOOL else build.cast(mask, dtype)
            for (lag, length), name in wanted.items():
                build.slice(mask, [most_lag - lag], [most_lag - lag + length], [0])
                build.finish(name)

    def at_most(self, value: str, limit: str) -> str:
        """Min takes no integers before opset 12."""
        return self._build.op("Where", self._build.op("Less", value, limit), value, limit)

    def clamped(self, value: str, top: str) -> str:
        zero, below = self._build.number(0, TensorProto.INT64), self.at_most(value, top)
        return self._build.op("Where", self._build.op("Greater", below, zero), below, zero)
