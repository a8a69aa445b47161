"""The receptive field of a model: for each axis its grid, its halo, and the scale of each output."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from tf2onnx_ctpad.ir.axes import SPATIAL, input_shapes
from tf2onnx_ctpad.ir.nodes import is_kind
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.size_multiples import total_stride
from tf2onnx_ctpad.receptive_field.following import Blocked, Trace
from tf2onnx_ctpad.receptive_field.sizes import InputAxis, Lengths, dynamic_axes, next_taken, takes
from tf2onnx_ctpad.receptive_field.stencils import WrongLength
from tf2onnx_ctpad.shapes.traits import Kind

_LONGEST_PERIOD = 1 << 14
_USUAL_LENGTHS = {1: 1 << 16, 2: 1 << 11}  # by the number of spatial axes. No network's window is as long.
_USUAL_SIDE = 1 << 9


@dataclass(frozen=True)
class Hindrance:
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class AxisField:
    """A tile gives a whole run's values if it starts on the `grid`, and its `halo` is cut off. Both count inputs."""

    axis: str
    grid: int | None = None
    halo: tuple[int, int] | None = None
    scales: dict[str, float] | None = None  # by output
    obstacle: Hindrance | None = None


def settled_trace(
    root: Scope, axis: InputAxis, others: Lengths, length: int, period: int = 1, is_stream: bool = False
) -> Trace:
    """Follow the axis from `length` up, in steps of the least multiple of `period` at which that can be done."""
    while True:
        try:
            return Trace(root, axis, others, length, period, is_stream=is_stream)
        except Blocked as blocked:
            if blocked.divisor == 1 or period * blocked.divisor > _LONGEST_PERIOD:
                blocked.period = period
                raise
            period *= blocked.divisor


def usual_trace(root: Scope, axis: InputAxis, is_stream: bool = False) -> Trace:
    """Follow the axis at great lengths: multiples of its grid, or else others that the model takes."""
    axes = dynamic_axes(root)
    usual = _USUAL_LENGTHS.get(sum(item.role in SPATIAL for item in axes), _USUAL_SIDE)
    others = {item: usual if item.role in SPATIAL else 1 for item in axes if item.role != "channels"}
    length = usual + -usual % total_stride(root)
    try:
        trace = settled_trace(root, axis, others, length, is_stream=is_stream)
    except Blocked as blocked:
        length += -length % blocked.period
        if isinstance(blocked.cause, WrongLength):
            length = next_taken(root, axis, length) or length
        trace = settled_trace(root, axis, others, length, blocked.period, is_stream)
    on_the_grid = length + -length % trace.grid
    if on_the_grid != length and takes(root, axis, on_the_grid):
        return settled_trace(root, axis, others, on_the_grid, trace.grid, is_stream)
    return trace


def halo_of(trace: Trace) -> tuple[int, int]:
    tracks = [trace.tracks[name] for name in trace.root.outputs if name in trace.tracks]
    sides = (
        [track.left / track.rate for track in tracks],
        [trace.least - (track.least - track.right) / track.rate for track in tracks],
    )
    left, right = (math.ceil(max([Fraction(0), *side]) / trace.grid) * trace.grid for side in sides)
    return left, right


def receptive_field(root: Scope) -> list[AxisField]:
    """Return an entry for each dynamic spatial axis."""
    found = []
    for axis in (axis for axis in dynamic_axes(root) if axis.role in SPATIAL):
        try:
            trace = usual_trace(root, axis)
        except Blocked as blocked:
            found.append(AxisField(axis.role, obstacle=Hindrance(blocked.layer, blocked.op_type, str(blocked.cause))))
        else:
            scales = {name: float(trace.tracks[name].rate) for name in sorted(root.outputs) if name in trace.tracks}
            found.append(AxisField(axis.role, trace.grid, halo_of(trace), scales))
    shapes = input_shapes(root)
    if not found and any(is_kind(node, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION) for node in root.nodes):
        images = [name for name, shape in shapes.items() if len(shape) > 2 and not root.is_stored(name)]
        return [AxisField("size", obstacle=Hindrance(name, "input", "has a fixed size")) for name in images[:1]]
    return found
