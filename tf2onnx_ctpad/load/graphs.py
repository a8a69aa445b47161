"""Sources that are TF1 graphs: frozen `.pb` files and checkpoints."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from tf2onnx_ctpad.common.formats import tensorflow_format
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.load.graph_ends import cut_off_training_data, inputs_for, likely_outputs, with_port
from tf2onnx_ctpad.load.opened import OpenedSource
from tf2onnx_ctpad.load.plain_paths import without_wildcards
from tf2onnx_ctpad.load.running import cpu_session, graph_runnable
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceObject
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.loaders import freeze_session

NameHints = tuple[Sequence[str], Sequence[str]]


def open_graph_file(source: SourceFile, hints: NameHints) -> OpenedSource:
    """Open a frozen graph or checkpoint. `hints` are default input and output names, used if the graph has them all."""
    if source.kind != "checkpoint":
        return _open(source, _read(source), hints, None)
    with without_wildcards(source.path.with_suffix("")) as checkpoint:
        return _open(source, _read(source), hints, checkpoint)


def open_graph_def(source: SourceObject) -> OpenedSource:
    return _open(source, tf.compat.v1.MetaGraphDef(graph_def=source.model), ((), ()), None)


def _open(source: Source, meta: Any, hints: NameHints, checkpoint: str | None) -> OpenedSource:
    nodes = graph_defs.by_name(meta.graph_def)
    given = _tensor_names(meta.graph_def, source.options.inputs, hints[0])
    outputs = _tensor_names(meta.graph_def, source.options.outputs, hints[1])
    if not outputs:
        raise CtpadError(_advice(source, nodes, given, likely_outputs(_import(meta, bool(checkpoint))[0])))
    inputs = given or inputs_for(nodes, outputs)
    if not inputs:
        raise CtpadError(
            f"no placeholder or iterator feeds {', '.join(outputs)}. Name the tensor to feed with --inputs"
        )
    fed = cut_off_training_data(meta.graph_def, inputs)
    graph, saver = _import(meta, bool(checkpoint))
    inputs = [fed.get(name, name) for name in inputs if graph.get_tensor_by_name(name).dtype != tf.resource]
    with graph.as_default(), cpu_session(graph) as session:
        if saver is not None:
            saver.restore(session, checkpoint)
        frozen, graph_def = freeze_session(source.name, session, inputs, outputs)
    frozen = replace(frozen, renames={tensor: name for name, tensor in fed.items()})
    return OpenedSource(frozen, lambda: graph_runnable(frozen, graph_def))


def _advice(source: Source, nodes: dict[str, Any], inputs: list[str], outputs: list[str]) -> str:
    problem = f"{source.name} does not say which tensors are its inputs and outputs"
    if not outputs:
        return f"{problem}. Name the outputs with --outputs"
    flags = ["--inputs", ",".join(inputs or inputs_for(nodes, outputs)), "--outputs", ",".join(outputs)]
    return f"{problem}. Give --outputs alone, or all the likely ones: {shlex.join(flags)}"


def _read(source: SourceFile) -> Any:
    content = source.path.read_bytes()
    meta = tf.compat.v1.MetaGraphDef()
    try:
        if source.kind == "checkpoint":
            meta.ParseFromString(content)
        elif tensorflow_format(source.path) == "saved-model":
            meta = saved_model_pb2.SavedModel.FromString(content).meta_graphs[0]
        else:
            meta.graph_def.ParseFromString(content)
    except DecodeError:
        meta.Clear()
    if not meta.graph_def.node:
        raise CtpadError(f"{source.path} is cut off, damaged or not a TensorFlow graph")
    return meta


def _import(meta: Any, is_checkpoint: bool) -> tuple[Any, Any]:
    try:
        return _import_as_it_is(meta, is_checkpoint)
    except ValueError:
        # Old checkpoints carry shape hints, mostly on gradient nodes, that today's shape functions contradict.
        for node in meta.graph_def.node:
            if not node.op.startswith("Placeholder"):
                node.attr.pop("_output_shapes", None)
        return _import_as_it_is(meta, is_checkpoint)


def _import_as_it_is(meta: Any, is_checkpoint: bool) -> tuple[Any, Any]:
    with tf.Graph().as_default() as graph:
        if is_checkpoint:
            return graph, tf.compat.v1.train.import_meta_graph(meta, clear_devices=True)
        tf.import_graph_def(meta.graph_def, name="")
        return graph, None


def _tensor_names(graph_def: Any, given: Sequence[str] | None, hint: Sequence[str]) -> list[str]:
    nodes = {node.name for node in graph_def.node}
    names = list(map(with_port, given or hint))
    for name in names:
        if (node := name.rpartition(":")[0]) not in nodes:
            if not given:
                return []
            close = ", ".join(f"{match}:0" for match in difflib.get_close_matches(node, nodes))
            advice = f". Did you mean {close}?" if close else ""
            raise CtpadError(f"the graph has no tensor {name!r}{advice}")
    return names
