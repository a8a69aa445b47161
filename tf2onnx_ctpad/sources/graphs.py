"""Sources that are TF1 graphs: frozen `.pb` files and checkpoints."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from tf2onnx_ctpad.common.formats import tensorflow_format
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.sources.opened import OpenedSource
from tf2onnx_ctpad.sources.running import cpu_session, graph_runnable
from tf2onnx_ctpad.sources.spec import Source, SourceFile, SourceObject
from tf2onnx_ctpad_handlers.freezing.loaders import freeze_session

_TRAINING = re.compile(
    r"(?i)(^|/)(gradients|gradient_tape|save|train|init|adam|momentum|rmsprop|beta\d_power)(_\d+)?(/|$)"
)
_NEVER_OUTPUTS = re.compile(r"Const|NoOp|Assert|Placeholder|Assign|Variable|Var(Handle|Is)|Apply|Summary|Switch|Shape")


NameHints = tuple[Sequence[str], Sequence[str]]


def open_graph_file(source: SourceFile, hints: NameHints) -> OpenedSource:
    """Open a frozen graph or checkpoint. `hints` are default input and output names, used if the graph has them all."""
    checkpoint = str(source.path.with_suffix("")) if source.kind == "checkpoint" else None
    return _open(source, _read(source), hints, checkpoint)


def open_graph_def(source: SourceObject) -> OpenedSource:
    return _open(source, tf.compat.v1.MetaGraphDef(graph_def=source.model), ((), ()), None)


def _open(source: Source, meta: Any, hints: NameHints, checkpoint: str | None) -> OpenedSource:
    inputs = _tensor_names(meta.graph_def, source.options.inputs, hints[0])
    outputs = _tensor_names(meta.graph_def, source.options.outputs, hints[1])
    if not inputs or not outputs:
        likely_inputs, likely_outputs = _likely_names(meta.graph_def)
        raise CtpadError(
            f"{source.name} does not say which tensors are its inputs and outputs. Choose from the likely ones: "
            f"--inputs {','.join(inputs or likely_inputs)} --outputs {','.join(outputs or likely_outputs)}"
        )
    try:
        graph, saver = _import(meta, bool(checkpoint))
    except ValueError:
        # Old checkpoints carry shape hints, mostly on gradient nodes, that today's shape functions contradict.
        for node in meta.graph_def.node:
            if not node.op.startswith("Placeholder"):
                node.attr.pop("_output_shapes", None)
        graph, saver = _import(meta, bool(checkpoint))
    inputs = [name for name in inputs if graph.get_tensor_by_name(name).dtype != tf.resource]
    with graph.as_default(), cpu_session(graph) as session:
        if saver is not None:
            saver.restore(session, checkpoint)
        frozen, graph_def = freeze_session(source.name, session, inputs, outputs)
    return OpenedSource(frozen, lambda: graph_runnable(frozen, graph_def))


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
    with tf.Graph().as_default() as graph:
        if is_checkpoint:
            return graph, tf.compat.v1.train.import_meta_graph(meta, clear_devices=True)
        tf.import_graph_def(meta.graph_def, name="")
        return graph, None


def _tensor_names(graph_def: Any, given: Sequence[str] | None, hint: Sequence[str]) -> list[str]:
    nodes = {node.name for node in graph_def.node}
    names = [name if ":" in name else f"{name}:0" for name in given or hint]
    for name in names:
        if (node := name.rpartition(":")[0]) not in nodes:
            if not given:
                return []
            close = ", ".join(f"{match}:0" for match in difflib.get_close_matches(node, nodes))
            advice = f". Did you mean {close}?" if close else ""
            raise CtpadError(f"the graph has no tensor {name!r}{advice}")
    return names


def _likely_names(graph_def: Any) -> tuple[list[str], list[str]]:
    nodes = [node for node in graph_def.node if not _TRAINING.search(node.name)]
    read = {name.lstrip("^").partition(":")[0] for node in nodes for name in node.input}
    inputs = [node.name for node in nodes if node.op.startswith("Placeholder")]
    unread = [node.name for node in nodes if node.name not in read and not _NEVER_OUTPUTS.search(node.op)]
    outputs = [name for name in unread if not name.endswith(("/read", "/ReadVariableOp", "/switch_t", "/switch_f"))]
    # A loss or a threshold often reads the prediction, which its author then gave a name of its own.
    outputs += [
        node.name for node in nodes if node.op in ("Sigmoid", "Softmax", "Tanh", "Identity") and "/" not in node.name
    ]
    return [f"{name}:0" for name in inputs[:10]], [f"{name}:0" for name in list(dict.fromkeys(outputs))[:10]]
