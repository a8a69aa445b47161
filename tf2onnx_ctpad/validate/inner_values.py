"""Reading the values inside an ONNX model. Only the main graph's can be read, since they must become outputs."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from tf2onnx_ctpad.ir.dependence import computed_from
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.inference import infer, shape_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, reads
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.state import with_defaults
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Feed, Inspector, Trace, TracedValue


def read_values(
    loaded: OnnxModel, settings: sessions.SessionSettings, names: Sequence[str], feeds: Sequence[Feed]
) -> Iterator[dict[str, Array]]:
    """Yield, for each feed, the values of those of `names` that the model has and that are tensors."""
    probe = with_defaults(loaded).copy()
    graph = probe.proto.graph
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


def inspector(loaded: OnnxModel, settings: sessions.SessionSettings) -> Inspector:
    scope = graph_of(loaded)

    def ops(feed: Feed) -> Trace:
        traced = ((node, name) for node in computed_from(scope, feed) for name in node.output if name)
        steps = [TracedValue(name, scope.name_of(node), node.op_type, tuple(reads(node))) for node, name in traced]
        return Trace(steps, {name: name for name in scope.outputs})

    @functools.cache
    def measuring() -> tuple[list[str], Any]:
        return _measuring_session(loaded, settings, scope)

    def measured_sizes(feed: Feed) -> dict[str, int]:
        names, session = measuring()
        return dict(zip(names, map(int, sessions.run(session, feed)), strict=True)) if names else {}

    def inferred_sizes(feed: Feed) -> dict[str, int]:
        inferred = infer(loaded.proto, loaded.proto.graph, pinned={name: value.shape for name, value in feed.items()})
        shapes = {value.name: shape_of(value.type) for value in (*inferred.value_info, *inferred.output)}
        known = {name: shape for name, shape in shapes.items() if shape is not None and None not in shape}
        return {name: math.prod(size or 0 for size in shape) for name, shape in known.items()}

    def read(names: Sequence[str], feed: Feed) -> dict[str, Array]:
        return next(read_values(loaded, settings, names, [feed]))

    return Inspector(ops, measured_sizes, inferred_sizes, read)


def _measuring_session(loaded: OnnxModel, settings: sessions.SessionSettings, scope: Scope) -> tuple[list[str], Any]:
    """Return the tensors that depend on the inputs, and a session whose outputs are their numbers of elements."""
    varying = computed_from(scope, scope.inputs)
    names = [name for node in varying for name in node.output if name and _is_tensor(scope, node, name)]
    probe = with_defaults(loaded).copy()
    build = scope.builder("measured")
    probe.proto.graph.ClearField("output")
    probe.proto.graph.output.extend(helper.make_empty_tensor_value_info(build.op("Size", name)) for name in names)
    probe.proto.graph.node.extend(build.nodes)
    plain = replace(settings, optimise=False, rounds_float16=False, measures_sizes=True)
    return names, sessions.open_session(probe, plain) if names else None


def _is_tensor(scope: Scope, node: NodeProto, name: str) -> bool:
    """Behind a contrib op no type is inferred, so there every op counts that cannot give a sequence or a map."""
    return bool(scope.dtype(name)) or not re.search("Sequence|Optional|Map|Identity|Loop|If", node.op_type)
