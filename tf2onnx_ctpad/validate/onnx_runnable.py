"""An ONNX model as something that `check` can run and look inside."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from tf2onnx_ctpad.common.options import CUDA_GRAPH
from tf2onnx_ctpad.data.axes import with_channels
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.size_multiples import size_multiples
from tf2onnx_ctpad.ir.state import state_of
from tf2onnx_ctpad.ir.stream_record import KEEP, StreamRecord, read_stream
from tf2onnx_ctpad.passes.lower.faults import SATURATING_INT8
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel
from tf2onnx_ctpad.runtime.runnable import Feed, Inspector, Runnable, fed_inputs
from tf2onnx_ctpad.runtime.streams import Stream, as_one_call, with_length
from tf2onnx_ctpad.validate import inner_values
from tf2onnx_ctpad.validate.onnx_outputs import output_traits


def onnx_runnable(loaded: OnnxModel, settings: sessions.SessionSettings) -> Runnable:
    """Open the model. Its state is fed back from call to call, and is not among its inputs and outputs."""
    scope = graph_of(loaded)
    state, record = state_of(loaded.proto), read_stream(loaded.proto)
    every_output = [value.name for value in loaded.proto.graph.output]
    outputs = [name for name in every_output if name not in state.values() and not (record and name == KEEP)]
    traits = {name: output_traits(scope, name) for name in outputs}
    if settings.provider == "cpu" and any(item.float16_layers for item in traits.values()):
        settings = replace(settings, rounds_float16=True)
    model = BoundModel(loaded, settings, binds=sessions.wants_graphs(loaded, settings))
    if model.graph_problem:
        raise CtpadError(f"it cannot run with {CUDA_GRAPH}=1: {model.graph_problem}")

    def run_calls(feeds: Sequence[Feed]) -> list[list[Array]]:
        model.reset()
        return [list(model.run(feed).values()) for feed in feeds]

    runnable = Runnable(
        f"onnxruntime {availability.version()} ({settings.provider})",
        [with_channels(scope, item) for item in fed_inputs(loaded.proto)],
        outputs,
        run_calls,
        traits,
        is_stateful=bool(state),
        inspector=inner_values.inspector(loaded, settings),
        placement=lambda feed: sessions.real_placement(loaded, settings, feed),
        size_multiple=functools.cache(lambda: _size_multiple(scope)),
    )
    return _on_whole_recordings(runnable, Stream(model, loaded.proto, record), record) if record else runnable


def _on_whole_recordings(chunked: Runnable, stream: Stream, record: StreamRecord) -> Runnable:
    def as_offline(feed: Feed) -> Feed:
        axes = record.inputs.items()
        return feed | {
            name: with_length(feed[name], axis, record.padded(feed[name].shape[axis])) for name, axis in axes
        }

    return replace(
        chunked,
        run_calls=lambda feeds: [list(stream.whole(feed).values()) for feed in feeds],
        is_stateful=False,
        inspector=Inspector(),
        placement=lambda feed: chunked.placement(as_one_call(record, feed)),
        as_offline=as_offline,
    )


def as_written(loaded: OnnxModel) -> Runnable:
    """Open a model as a reference. It computes what its nodes say, whatever stale shapes or an optimiser make of them.

    A quantized model is optimised, since only then are its layers computed in integers that do not saturate.
    """
    plain = loaded.copy()
    plain.proto.graph.ClearField("value_info")
    is_quantized = sessions.is_quantized(loaded) or sessions.has_fault(loaded, SATURATING_INT8)
    settings = sessions.SessionSettings("cpu", optimise=is_quantized, uses_library=False)
    return onnx_runnable(plain, settings)


def _size_multiple(scope: Scope) -> int:
    found = size_multiples(scope)
    return math.lcm(*found.to_run.values()) if found else 1
