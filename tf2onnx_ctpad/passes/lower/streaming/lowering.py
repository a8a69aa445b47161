"""The pass itself. Each layer keeps its last inputs as state, and the shorter branch of each join is delayed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from tf2onnx_ctpad.common.constants import STATE_SUFFIX
from tf2onnx_ctpad.errors import CtpadError, LayerError
from tf2onnx_ctpad.ir.axes import SPATIAL
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.state import state_of, store_first_values
from tf2onnx_ctpad.ir.stream_record import KEEP, STEPS, StreamOutput, StreamRecord, read_stream, write_stream
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.passes.job import Lowering
from tf2onnx_ctpad.passes.lower.streaming.layers import streamed
from tf2onnx_ctpad.passes.lower.streaming.signals import Signal, Signals
from tf2onnx_ctpad.receptive_field.field import usual_trace
from tf2onnx_ctpad.receptive_field.following import Blocked, Trace
from tf2onnx_ctpad.receptive_field.sizes import InputAxis, dynamic_axes
from tf2onnx_ctpad.receptive_field.stencils import Obstacle

_OLDEST_OPSET = 10
_REFUSAL = "so the model cannot be streamed"


def make_streaming(root: Scope, job: Lowering) -> None:
    if not job.stream:
        return
    axis = _time_axis(root)
    trace = _trace(root, axis, job.stream)
    signals = Signals(trace, job.stream, root.builder("stream"))
    found = {name: _input(signals, name) for name, _ in axis.places}
    for node in (Node(root, proto) for proto in root.nodes):
        if node.output in trace.tracks:
            try:
                results = streamed(signals, node, {name: found[name] for name in node.proto.input if name in found})
            except Obstacle as cause:
                raise LayerError(node.name, f"this {node.op_type} {cause}, {_REFUSAL}") from cause
            found |= {signal.name: signal for signal in results}
            root.replace(node.proto, [])
        elif node.output in trace.from_sizes:
            _replace_size_arithmetic(trace, node)
    assert isinstance(root.body, GraphProto)
    if still := [value.name for value in root.body.output if value.name not in found]:
        raise CtpadError(f"the output {still[0]!r} does not run along time, {_REFUSAL}. Leave it out with --outputs")
    if both := sorted(root.inputs & root.outputs):
        raise CtpadError(f"{both[0]!r} is an input and an output, {_REFUSAL}. Put an Identity between the two")
    outputs = _outputs(signals, [found[value.name] for value in root.body.output])
    signals.finish()
    root.prepend(signals.build.nodes)
    _declare(root, root.body, signals)
    store_first_values(root.index.model.proto, signals.first_values)
    record = StreamRecord(job.stream, dict(axis.places), outputs, trace.period, trace.least % trace.period)
    write_stream(root.index.model.proto, record)


def _time_axis(root: Scope) -> InputAxis:
    model = root.index.model.proto
    if read_stream(model) or state_of(model):
        raise CtpadError("--stream is for an offline model, and this one has state already")
    if root.opset < _OLDEST_OPSET:
        raise CtpadError(f"--stream needs opset {_OLDEST_OPSET} or later, and the model has {root.opset}")
    axes = [axis for axis in dynamic_axes(root) if axis.role != "batch"]
    if len(axes) != 1 or axes[0].role not in SPATIAL:
        found = " and ".join(f"the {axis.role}" for axis in axes) or "none"
        advice = "Also pin the others, as in --inputs NAME[1,-1,80]" if axes else "For a Keras model, add --any-size"
        raise CtpadError(f"--stream needs one dynamic axis beside the batch, and the model has {found}. {advice}")
    return axes[0]


def _trace(root: Scope, axis: InputAxis, steps: int) -> Trace:
    """Follow time for as many lengths of the recording as the model treats alike."""
    try:
        trace = usual_trace(root, axis, is_stream=True)
    except Blocked as blocked:
        is_stocks = "SpaceToBatchND" in blocked.layer  # That is how stock tf2onnx leaves a dilated convolution.
        advice = ". Give --stream to `convert`, with the TensorFlow model" * is_stocks
        raise LayerError(blocked.layer, f"{blocked.reason}, {_REFUSAL}{advice}") from blocked
    if steps % trace.grid:
        nearest = max(round(steps / trace.grid), 1) * trace.grid
        raise CtpadError(
            f"--stream {steps} is off the grid of the model's strides, which is {trace.grid}. Take {nearest}"
        )
    others = {other: 1 for other in dynamic_axes(root) if other != axis}
    for period in (number for number in range(1, trace.period) if trace.period % number == 0):
        with suppress(Blocked):
            return Trace(root, axis, others, trace.least, period, is_linear=False, is_stream=True)
    return trace


def _input(signals: Signals, name: str) -> Signal:
    """What a caller leaves in the steps behind the end counts as zeros."""
    build, count = signals.build, signals.per_call(name)
    trailing = len(signals.shape(name)) - 1 - signals.trace.tracks[name].axis
    places = build.constant(np.arange(count, dtype=np.int64).reshape(-1, *[1] * trailing))
    value = signals.where(name, build.op("Less", places, STEPS), name, build.number(0, signals.dtype(name)))
    return Signal(name, value, 0)


def _replace_size_arithmetic(trace: Trace, node: Node) -> None:
    """It would now measure a chunk. What does not depend on the length is a constant, and the rest is not read."""
    build, kept = node.scope.builder(node.name), [name for name in node.outputs if name not in trace.varying]
    if any(trace.sizes.integers(name) is None for name in kept):
        return
    for name in kept:
        values = np.reshape(trace.sizes.integers(name) or [], np.shape(np.asarray(trace.sizes.values(name))))
        build.constant(values.astype(helper.tensor_dtype_to_np_dtype(name.dtype)))
        build.finish(name)
    node.scope.replace(node.proto, build.nodes)


def _outputs(signals: Signals, results: Iterable[Signal]) -> tuple[StreamOutput, ...]:
    build, clock, outputs, bounds = signals.build, signals.clock, [], []
    for x in results:
        track, count, delay = signals.trace.tracks[x.name], signals.per_call(x.name), max(signals.ready(x), 0)
        build.op("Identity", signals.delayed(x, delay))
        build.finish(x.name)
        start = clock.positions(count, delay, 1)
        ends = build.op("Concat", build.integers([0]), clock.size(track.size), axis=0)
        bounds.append(build.unsqueeze(clock.clamped(build.op("Sub", ends, start), build.integers([count])), [0]))
        outputs.append(StreamOutput(x.name, track.axis, count, delay))
    build.op("Concat", *bounds, axis=0)
    build.finish(KEEP)
    return tuple(outputs)


def _declare(root: Scope, graph: GraphProto, signals: Signals) -> None:
    """Give the graph its new inputs and outputs, all at fixed sizes."""

    def described(name: str, dtype: int, shape: Iterable[int]) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, dtype, list(shape))

    for value in (*graph.input, *graph.output):
        sizes = signals.trace.sizes.shape(value.name) or []
        shape = signals.shape(value.name) if value.name in signals.trace.tracks else [size.constant for size in sizes]
        if sizes:
            value.type.CopyFrom(described(value.name, value.type.tensor_type.elem_type, shape).type)
    del graph.value_info[:]
    graph.input.append(described(STEPS, TensorProto.INT64, [1]))
    graph.output.append(described(KEEP, TensorProto.INT64, [len(graph.output), 2]))
    for name, first in signals.first_values.items():
        dtype = helper.np_dtype_to_tensor_dtype(first.dtype)
        graph.input.append(described(name, dtype, first.shape))
        graph.output.append(described(name + STATE_SUFFIX, dtype, first.shape))
    root.outputs.update(value.name for value in graph.output)
