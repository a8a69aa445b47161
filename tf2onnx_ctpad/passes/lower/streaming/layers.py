"""Each kind of node in its streaming form. A function gets the node's tracked inputs, and returns its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose.geometry import Window
from tf2onnx_ctpad.conv_transpose.layer import read_layer
from tf2onnx_ctpad.conv_transpose.strategies import explicit
from tf2onnx_ctpad.conv_transpose.strategies.interface import Refusal
from tf2onnx_ctpad.conv_transpose.windows import resolve
from tf2onnx_ctpad.ir.build import TO_THE_END
from tf2onnx_ctpad.ir.nodes import edited
from tf2onnx_ctpad.ir.operands import filling
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.passes.lower.streaming.signals import Padding, Signal, Signals
from tf2onnx_ctpad.receptive_field.op_rules import pad_widths
from tf2onnx_ctpad.receptive_field.stencils import Obstacle, Stencil, window_pads
from tf2onnx_ctpad.shapes.operation import Span
from tf2onnx_ctpad.shapes.traits import RESHAPING, Kind

Inputs = dict[str, Signal]
_MODE = "coordinate_transformation_mode"
_VIEWS = (*RESHAPING, Kind.TRANSPOSE)


def streamed(signals: Signals, node: Node, inputs: Inputs) -> list[Signal]:
    trace = signals.trace
    if any(trace.tracks[name].end for name in node.outputs if name in trace.tracks):
        raise Obstacle("takes a piece from one end of the recording")
    if stencil := trace.stencils.get(node.output):
        x = next(iter(inputs.values()))
        return [_ALONG_TIME.get(node.kind, _in_blocks)(signals, node, x, stencil)]
    if node.is_kind(Kind.RECURRENT) and trace.tracks[node.input(0)].axis == 0:
        return [_recurrent(signals, node, inputs[node.input(0)])]
    if len(inputs) == 1 and _passes_padding_on(signals, node, x := next(iter(inputs.values()))):
        return [replace(x, name=node.output, chunk=_on_chunks(signals, node, {x.name: x.chunk})[0])]
    if node.is_kind(Kind.GATHER) and node.input(1) in inputs:  # Outside the recording, an index is arbitrary.
        x = inputs[node.input(1)]
        delay = max(signals.ready(x), 0)
        (chunk,) = _on_chunks(signals, node, {x.name: signals.read_padded(x, delay, signals.per_call(x.name))})
        return [Signal(node.output, chunk, delay)]
    delay = max(map(signals.earliest, inputs.values()), default=0)  # The shorter branches of a join wait.
    chunks = _on_chunks(signals, node, {name: signals.delayed(x, delay) for name, x in inputs.items()})
    return [
        Signal(name, chunk, delay) for name, chunk in zip(node.outputs, chunks, strict=True) if name in trace.tracks
    ]


def _passes_padding_on(signals: Signals, node: Node, x: Signal) -> bool:
    """A window behind such a node then needs no delay for the padding."""
    if node.is_kind(*_VIEWS):
        return not signals.trace.tracks[node.output].is_merged
    return node.is_kind(Kind.ELEMENTWISE, Kind.QUANTIZER) and bool(x.padding and x.padding.mode != b"constant")


def _on_chunks(signals: Signals, node: Node, chunks: dict[str, str], length: int | None = None) -> list[str]:
    """Apply the node to chunks. Operands that were computed from the length become constants."""
    build = signals.build
    inputs = [chunks.get(name, name) for name in node.inputs]
    if node.is_kind(*RESHAPING):
        return [build.reshape(inputs[0], signals.shape(node.output, length))]
    if node.is_kind(Kind.FILL, Kind.EXPAND) or (node.is_kind(Kind.TILE) and not chunks):
        shape = build.integers(signals.shape(node.output))
        return [build.like(node.proto, [shape]) if node.is_kind(Kind.FILL) else build.op("Expand", inputs[0], shape)]
    if node.is_kind(Kind.SLICE):
        return [_sliced(signals, node, inputs[0])]
    if node.is_kind(Kind.RESIZE) and node.input(3):
        inputs[3] = build.integers(signals.shape(node.output, length))
    outputs = [name and build.name("out") for name in node.outputs]
    changes = {}
    if node.attribute(_MODE) == b"pytorch_half_pixel" and signals.shape(node.output, length).count(1) > sum(
        size.value == 1 for size in signals.trace.shape(node.output)
    ):
        changes[_MODE] = "half_pixel"  # The two differ at a size of 1, which only the chunk has.
    build.nodes.append(edited(node.proto, inputs, outputs, **changes))
    return outputs


def _sliced(signals: Signals, node: Node, chunk: str, step: int = 1) -> str:
    spans = [span for span in signals.trace.operation(node).indices() if isinstance(span, Span)]
    spans[signals.trace.tracks[node.input(0)].axis] = Span(step=step)
    parts = {axis: span.as_slice() for axis, span in enumerate(spans) if span != Span()}
    if not parts:
        return chunk
    starts = [part.start or 0 for part in parts.values()]
    ends = [TO_THE_END if part.stop is None else part.stop for part in parts.values()]
    operands = (starts, ends, list(parts), [part.step for part in parts.values()])
    return signals.build.op("Slice", chunk, *map(signals.build.integers, operands))


def _stretch(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> tuple[int, int, int]:
    """Return the least delay of a window's result, and the lag and the length of what one call then reads."""
    ready = signals.ready(x, stencil.span - 1 - stencil.before)
    delay = max(-((stencil.before - stencil.span - ready) // stencil.down) - 1, 0)
    length = (signals.per_call(node.output) - 1) * stencil.down + stencil.span
    return delay, delay * stencil.down + stencil.before, length


def _window(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> Signal:
    build, axis = signals.build, signals.trace.tracks[x.name].axis
    delay, lag, length = _stretch(signals, node, x, stencil)
    sizes = signals.trace.shape(x.name)[2:]
    pads = [(0, 0) if index == axis - 2 else window_pads(node, index, size) for index, size in enumerate(sizes)]
    attributes: dict[str, Any] = {"pads": [pair[side] for side in (0, 1) for pair in pads], "auto_pad": None}
    leaves_pads_out = node.is_op("MaxPool") or (node.is_op("AveragePool") and not node.attribute("count_include_pad"))
    if node.is_op("AveragePool") and node.attribute("ceil_mode") and not leaves_pads_out:
        raise Obstacle("has ceil_mode and count_include_pad, whose last window differs by runtime")
    # The first state is the zeros that a causal layer needs, if nothing is computed before the start.
    has_its_zeros = not leaves_pads_out and not x.delay and not x.padding
    if not stencil.passes_the_end and (stencil.before <= 0 or has_its_zeros):
        return Signal(
            node.output, build.like(node.proto, [signals.read(x, lag, length), *node.inputs[1:]], **attributes), delay
        )
    dtype = signals.dtype(x.name)
    lowest = -128 if dtype == TensorProto.INT8 else 0 if dtype == TensorProto.UINT8 else -math.inf
    value = signals.read_padded(x, lag, length, lowest if node.is_op("MaxPool") else 0)
    result = build.like(node.proto, [value, *node.inputs[1:]], **attributes)
    if leaves_pads_out and node.is_op("AveragePool"):
        mask = build.reshape(signals.inside(x, lag, length, dtype), [1, 1, length])
        along = {
            key: own[axis - 2 : axis - 1]
            for key in ("kernel_shape", "strides", "dilations")
            if (own := node.attribute(key))
        }
        share = build.op("AveragePool", mask, **along)
        result = build.op("Div", result, build.reshape(share, [-1, *[1] * (len(sizes) + 1 - axis)]))
    return Signal(node.output, result, delay)


def _transposed(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> Signal:
    """Overlap and add: what reaches beyond this call's elements is the state."""
    build, axis, layer = signals.build, signals.trace.tracks[x.name].axis, read_layer(node.scope, node.proto)
    windows = list(resolve(layer, "ort") or ())
    begin, tail = windows[axis - 2].begin, stencil.span - stencil.up
    windows[axis - 2] = Window(0, min(tail, 0))
    lag = max(signals.ready(x), -(begin // stencil.up), 0)
    value = signals.read_padded(x, lag, signals.per_call(x.name))
    try:
        explicit.emit(replace(layer, node=edited(node.proto, [value, node.input(1)])), tuple(windows), build)
    except Refusal as refusal:
        raise Obstacle(f"cannot be streamed, since {refusal}") from refusal
    result, count, rank = build.nodes[-1].output[0], signals.per_call(node.output), layer.rank + 2
    if tail > 0:
        state = signals.state(signals.shape(node.output, tail), signals.dtype(x.name))
        widths = [count * (index == rank + axis) for index in range(2 * rank)]
        result, rest = build.split(build.op("Add", result, build.pad(state, widths)), [count, tail], axis)
        signals.carry(state, rest)
    if layer.bias:
        result = build.op("Add", result, build.unsqueeze(layer.bias, range(1, rank - 1)))
    return Signal(node.output, result, lag * stencil.up + begin)


def _in_blocks(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> Signal:
    """A chunk must start where a block does."""
    blocks = -(-signals.earliest(x) // stencil.down)
    (result,) = _on_chunks(signals, node, {x.name: signals.delayed(x, blocks * stencil.down)})
    return Signal(node.output, result, blocks * stencil.up)


def _resize(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> Signal:
    """An interpolation reads a margin on each side, and beyond the recording it repeats the edge."""
    first, last = stencil.within(0, stencil.down - 1)
    margins = [-(-max(excess, 0) // stencil.up) for excess in (first, stencil.up - 1 - last)]
    if not any(margins):
        return _in_blocks(signals, node, x, stencil)
    if node.attribute("exclude_outside") or node.attribute("antialias"):
        raise Obstacle("weighs the ends of the recording in a way of its own")
    delay, per_call = signals.earliest(x), signals.per_call(x.name)
    reach = (margins[1] + 1) * stencil.down
    edged = Signal(
        x.name, signals.delayed(x, delay), delay, Padding(b"edge", 0, reach, signals.trace.tracks[x.name].size)
    )
    blocks = -(-signals.ready(edged) // stencil.down) + margins[1]
    length = per_call + sum(margins) * stencil.down
    value = signals.read(edged, (blocks + margins[0]) * stencil.down, length)
    (result,) = _on_chunks(signals, node, {x.name: value}, length // stencil.down * stencil.up)
    start, axis = margins[0] * stencil.up, signals.trace.tracks[x.name].axis
    return Signal(
        node.output,
        signals.build.slice(result, [start], [start + signals.per_call(node.output)], [axis]),
        blocks * stencil.up,
    )


def _slice(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> Signal:
    if stencil.down == 1:  # A crop only renumbers the elements.
        delay = signals.earliest(x)
        return Signal(node.output, _sliced(signals, node, signals.delayed(x, delay)), delay - stencil.before)
    delay, lag, length = _stretch(signals, node, x, stencil)
    return Signal(node.output, _sliced(signals, node, signals.read(x, lag, length), stencil.down), delay)


def _pad(signals: Signals, node: Node, x: Signal, stencil: Stencil) -> Signal:
    build, track, delay = signals.build, signals.trace.tracks[x.name], signals.earliest(x)
    chunk, mode, after = signals.delayed(x, delay), node.attribute("mode", b"constant"), 0
    if node.is_op("Concat"):
        numbers = {filling(node.scope, name) for name in node.inputs if name != x.name}
        if len(numbers) > 1 or (number := numbers.pop()) is None:
            raise Obstacle("puts other values than one constant around the recording")
        value = build.number(number, signals.dtype(x.name))
    else:
        widths = [(before.constant, behind.constant) for before, behind in pad_widths(signals.trace, node)]
        after, widths[track.axis] = widths[track.axis][1], (0, 0)
        value = node.input(2) or build.number(node.attribute("value", 0), signals.dtype(x.name))
        if np.any(pads := [pair[side] for side in (0, 1) for pair in widths]):
            operands = [build.integers(pads), *node.inputs[2:3]] if build.opset >= 11 else []
            chunk = build.like(node.proto, [chunk, *operands], pads=None if operands else pads)
    return Signal(node.output, chunk, delay - stencil.before, Padding(mode, stencil.before, after, track.size, value))


def _recurrent(signals: Signals, node: Node, x: Signal) -> Signal:
    """The recording may start inside a chunk. That is then run in two parts, and the state is reset between them."""
    build, delay, per_call = signals.build, signals.earliest(x), signals.per_call(x.name)
    calls, early = divmod(delay, per_call)
    chunk, dtype = signals.delayed(x, delay), signals.dtype(x.name)
    *_, batch, units = signals.shape(node.output)
    firsts = [node.input(index) for index in ((5, 6) if node.is_op("LSTM") else (5,))]
    states = [signals.state([1, batch, units], dtype) for _ in firsts]
    parts, values, results = build.split(chunk, [early, per_call - early], 0) if early else [chunk], list(states), []
    for part in parts:
        if part is parts[-1] and (delay or any(firsts)):
            has_begun = build.op("Greater", signals.clock.calls, build.integers([calls]))
            values = [
                build.op("Where", has_begun, own, first or build.number(0, dtype))
                for own, first in zip(values, firsts, strict=True)
            ]
        inputs = [part, *(node.input(index) for index in range(1, 5)), *values, *node.inputs[7:]]
        outputs = [build.name("out") for _ in range(len(states) + 1)]
        build.nodes.append(edited(node.proto, inputs, outputs))
        build.nodes[-1].name = node.name if part is parts[-1] else outputs[0]
        results.append(outputs[0])
        values = outputs[1:]
    for state, value in zip(states, values, strict=True):
        signals.carry(state, value)
    return Signal(node.output, build.op("Concat", *results, axis=0) if early else results[0], delay)


_ALONG_TIME: dict[Kind, Callable[[Signals, Node, Signal, Stencil], Signal]] = {
    Kind.CONVOLUTION: _window,
    Kind.POOLING: _window,
    Kind.TRANSPOSED_CONVOLUTION: _transposed,
    Kind.RESIZE: _resize,
    Kind.SLICE: _slice,
    Kind.PAD: _pad,
    Kind.CONCAT: _pad,
}
