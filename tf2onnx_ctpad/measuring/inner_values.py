"""Reading the values inside an ONNX model. Only the main graph's can be read, since they must become outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import helper

from tf2onnx_ctpad.graph.dependence import computed_from
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import Array, reads
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Feed, Trace, TracedValue


def read_values(
    loaded: OnnxFile, settings: sessions.SessionSettings, names: Sequence[str], feeds: Sequence[Feed]
) -> Iterator[dict[str, Array]]:
    """Yield, for each feed, the values of those of `names` that the model has and that are tensors."""
    probe = loaded.copy()
    graph = probe.model.graph
    present = {*(value.name for value in graph.input), *(name for node in graph.node for name in node.output)}
    wanted = [name for name in dict.fromkeys(names) if name in present]
    if not wanted:
        yield from ({} for _ in feeds)
        return
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    session = sessions.open_session(probe, settings)
    for feed in feeds:
        results = zip(wanted, sessions.run(session, feed), strict=True)
        yield {name: value for name, value in results if isinstance(value, np.ndarray)}


def trace(loaded: OnnxFile, settings: sessions.SessionSettings, feed: Feed) -> Trace:
    scope = ModelEditor(loaded.model).root
    traced = [(node, name) for node in computed_from(scope, feed) for name in node.output if name]
    (values,) = read_values(loaded, settings, [name for _, name in traced], [feed])
    steps = [
        TracedValue(name, scope.name_of(node), node.op_type, tuple(reads(node)), values.get(name))
        for node, name in traced
    ]
    return Trace(steps, {name: name for name in scope.outputs})
