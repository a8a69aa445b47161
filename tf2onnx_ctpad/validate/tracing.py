"""Reading the values inside a model, within limits on memory and time.

All the tensors of one run can take a hundred times the memory of the run itself. So their sizes are measured first, and
they are read in groups, with one run for each group.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.runnable import Feed, Inspector, Trace

_ELEMENTS_AT_ONCE = 1 << 27
_ELEMENTS_KEPT = 1 << 26  # This limits the trace of one model.
_SECONDS = 120


def in_groups(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Split tensors of these sizes into groups that fit in memory together."""
    group: list[str] = []
    total = 0
    for name, size in sizes.items():
        if group and total + size > _ELEMENTS_AT_ONCE:
            yield group
            group, total = [], 0
        group.append(name)
        total += size
    yield from [group] if group else []


def inner_values(inspector: Inspector, feed: Feed, names: Sequence[str] | None = None) -> Iterator[tuple[str, Array]]:
    """Yield those of `names` that can be read, or else every tensor, with their values."""
    sizes = inspector.measured_sizes(feed)
    return _read(inspector, feed, sizes if names is None else {name: sizes[name] for name in names if name in sizes})


def _read(inspector: Inspector, feed: Feed, sizes: Mapping[str, int]) -> Iterator[tuple[str, Array]]:
    deadline = time.monotonic() + _SECONDS
    for group in in_groups(sizes):
        if time.monotonic() > deadline:
            raise CtpadError(f"reading its inner values takes over {_SECONDS} seconds at this size")
        yield from inspector.read(group, feed).items()


def comparable_traces(inspectors: Sequence[Inspector], feed: Feed) -> list[Trace]:
    """Trace each model. Where that would take too much memory, large tensors are subsampled, and alike in all."""
    measured = [inspector.measured_sizes(feed) for inspector in inspectors]
    most = _ELEMENTS_KEPT
    while any(sum(min(size, most) for size in sizes.values()) > _ELEMENTS_KEPT for sizes in measured):
        most //= 2
    traces = []
    for inspector, sizes in zip(inspectors, measured, strict=True):
        values = {name: subsampled(value, most) for name, value in _read(inspector, feed, sizes)}
        ops = inspector.ops(feed)
        traces.append(replace(ops, values=[replace(item, value=values.get(item.tensor)) for item in ops.values]))
    return traces


def subsampled(value: Array, most: int) -> Array:
    """Keep at most `most` elements. The choice includes the borders, and does not depend on the order of the axes."""
    if value.size <= most:
        return value
    longest = min(max(value.shape), most)
    while longest > 1 and math.prod(min(size, longest) for size in value.shape) > most:
        longest = longest * 7 // 8
    return value[np.ix_(*(np.linspace(0, size - 1, min(size, longest), dtype=int) for size in value.shape))]
