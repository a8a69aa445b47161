"""Sources that are TF1 graphs: frozen `.pb` files and checkpoints."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.saved_model import loader_impl

from tf2onnx_ctpad.common.formats import tensorflow_format
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.load import switches
from tf2onnx_ctpad.load.functions import chosen_tags
from tf2onnx_ctpad.load.graph_ends import cut_off_training_data, inputs_for, likely_outputs
from tf2onnx_ctpad.load.opened import OpenedSource, flags_for_inference
from tf2onnx_ctpad.load.plain_paths import without_wildcards
from tf2onnx_ctpad.load.running import cpu_session, graph_runnable
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceObject
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import with_port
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


def open_with_switches(source: SourceFile) -> OpenedSource | None:
    """Open a TF1 SavedModel that has training switches as the checkpoint that it is, to fix them before freezing."""
    options, tags = source.options, chosen_tags(source.path, source.options.tag)
    graphs = loader_impl.parse_saved_model(str(source.path)).meta_graphs
    meta = next(item for item in graphs if sorted(item.meta_info_def.tags) == tags)
    keys = [key for key in meta.signature_def if not key.startswith("_")]
    key = options.signature_def or (keys[0] if len(keys) == 1 else "serving_default")
    if meta.HasField("object_graph_def") or key not in keys:
        return None
    signature = meta.signature_def[key]
    inputs, outputs = (
        {side[name].name: name for name in sorted(side)} for side in (signature.inputs, signature.outputs)
    )
    if not switches.open_switches(graph_defs.pruned(meta.graph_def, outputs), inputs):
        return None
    names = {} if options.use_graph_names else inputs
    if not options.use_graph_names:
        names = names | {tensor: f"{key}_output" if key in inputs.values() else key for tensor, key in outputs.items()}
    tensors = options.inputs if all(":" in name for name in options.inputs or ()) else None
    choice = replace(options, inputs=tensors, outputs=options.outputs or list(outputs))
    with without_wildcards(source.path) as folder:
        checkpoint = f"{folder}/variables/variables" if meta.HasField("saver_def") else None
        return _open(replace(source, options=choice), meta, ((), ()), checkpoint, names)


def _open(
    source: Source, meta: Any, hints: NameHints, checkpoint: str | None, names: Mapping[str, str] | None = None
) -> OpenedSource:
    """`names` are those of a signature, by tensor."""
    nodes, options, names = graph_defs.by_name(meta.graph_def), source.options, names or {}
    given = _tensor_names(meta.graph_def, options.inputs, hints[0])
    outputs = _tensor_names(meta.graph_def, options.outputs, hints[1])
    if not outputs:
        raise CtpadError(_advice(source, nodes, given, likely_outputs(_import(meta, bool(checkpoint))[0])))
    kept = {*given, *options.kept_inputs, *(tensor for tensor, name in names.items() if name in options.kept_inputs)}
    needed = inputs_for(nodes, outputs)
    values = switches.for_inference(graph_defs.pruned(meta.graph_def, outputs), names)
    fixed = switches.fix_in_graph(meta.graph_def, options.values or {}, names, set(map(graph_defs.node_of, kept)))
    inputs = [name for name in given if name not in fixed] or inputs_for(nodes, outputs)
    if not inputs:
        raise CtpadError(
            f"no placeholder or iterator feeds {', '.join(outputs)}. Name the tensor to feed with --inputs"
        )
    told = {names.get(name, name): value for name, value in fixed.items() if name in needed or options.values}
    # A branch for training that updates variables cannot be frozen.
    ops = {nodes[name].op for name in graph_defs.upstream(nodes, outputs, lambda node: node.input)}
    if ops & {"RefSwitch", "Assign", "AssignAdd", "AssignSub"} and (flags := flags_for_inference(values, told)):
        raise CtpadError(f"the graph updates variables in training. To convert it for inference, add {flags}")
    fed = cut_off_training_data(meta.graph_def, inputs)
    if not checkpoint:  # In a frozen graph, such a branch assigns to constants, and TensorFlow would not import it.
        meta.graph_def.CopyFrom(
            graph_defs.pruned(meta.graph_def, [*outputs, *(fed.get(name, name) for name in inputs)])
        )
    graph, saver = _import(meta, bool(checkpoint))
    inputs = [fed.get(name, name) for name in inputs if graph.get_tensor_by_name(name).dtype != tf.resource]
    with graph.as_default(), cpu_session(graph) as session:
        if saver is not None:
            saver.restore(session, checkpoint)
        frozen, graph_def = freeze_session(source.name, session, inputs, outputs)
    frozen = replace(frozen, renames={**names, **{tensor: name for name, tensor in fed.items()}})
    return OpenedSource(frozen, lambda: graph_runnable(frozen, graph_def), told, values)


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
