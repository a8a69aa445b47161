"""Sources that are functions: SavedModels and `tf.function`s."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.load.opened import OpenedSource
from tf2onnx_ctpad.load.plain_paths import without_wildcards
from tf2onnx_ctpad.load.running import function_runnable, graph_runnable
from tf2onnx_ctpad.load.spec import SourceFile
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad_handlers.freezing.loaders import freeze_function, freeze_saved_model


def open_saved_model(source: SourceFile) -> OpenedSource:
    options = source.options
    # A name without a port is the signature's. It only carries a shape, where a tensor's name also cuts the graph.
    inputs = options.inputs if all(":" in name for name in options.inputs or ()) else None
    with without_wildcards(source.path) as path:
        frozen, function, owner = freeze_saved_model(
            path,
            inputs,
            options.outputs,
            options.state_as_io,
            tag=chosen_tags(source.path, options.tag),
            signatures=[options.signature_def] if options.signature_def else None,
            concrete_function=options.concrete_function,
            use_graph_names=options.use_graph_names,
        )
    frozen = replace(frozen, name=source.name)
    if inputs is None:
        for name in options.inputs or ():
            frozen.input_named(name)

    def runnable() -> Runnable:
        is_cut = inputs or options.outputs  # Only the graph then has those inputs and outputs.
        return graph_runnable(frozen) if is_cut else function_runnable(frozen, _flat_call(function, owner))

    return OpenedSource(frozen, runnable)


def chosen_tags(path: Path, given: str | None) -> list[str]:
    """Return the tags of the graph to load. Without any `given`, that is the only one, or the one for serving."""
    choices = [sorted(graph.meta_info_def.tags) for graph in loader_impl.parse_saved_model(str(path)).meta_graphs]
    if given is None and len(choices) == 1:
        return choices[0]
    wanted = sorted(filter(None, map(str.strip, ("serve" if given is None else given).split(","))))
    if wanted not in choices:
        flags = " or ".join(f"--tag {shlex.quote(','.join(tags))}" for tags in choices)
        raise CtpadError(f"{path} has no graph with the tags {wanted}. Give {flags}")
    return wanted


def open_function(function: Any, signature: Any, state_as_io: bool) -> OpenedSource:
    signature = function.input_signature if signature is None else signature
    if signature is None:
        raise CtpadError("the tf.function needs an input_signature")
    concrete = function.get_concrete_function(*signature)
    frozen = freeze_function(concrete.name.decode(), function, concrete, None, state_as_io)
    return OpenedSource(frozen, lambda: function_runnable(frozen, _flat_call(concrete, function)))


def _flat_call(concrete: Any, owner: Any) -> Callable[..., Any]:
    """Wrap `concrete` to take its tensors in order. The wrapper keeps `owner` alive, and with it the variables."""

    def call(*tensors: Any) -> Any:
        _ = owner
        signature = concrete.structured_input_signature
        if signature is None or not any(signature):
            return concrete(*tensors)
        given = iter(tensors)
        args, kwargs = tf.nest.map_structure(lambda s: next(given) if isinstance(s, tf.TensorSpec) else s, signature)
        return concrete(*args, **kwargs)

    return call
