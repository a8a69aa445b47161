"""Sources that are functions: SavedModels, Keras models and `tf.function`s."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.graph.build import UniqueNames
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad.sources.cudnn import without_cudnn
from tf2onnx_ctpad.sources.opened import OpenedSource
from tf2onnx_ctpad.sources.running import function_runnable, graph_runnable
from tf2onnx_ctpad.sources.spec import SourceFile, SourceOptions
from tf2onnx_ctpad.sources.time_distributed import steps_in_the_batch
from tf2onnx_ctpad_handlers.freezing.loaders import freeze_function, freeze_saved_model
from tf2onnx_ctpad_handlers.freezing.pinning import pinned_shape


def open_saved_model(source: SourceFile) -> OpenedSource:
    options = source.options
    # A name without a port is the signature's. It only carries a shape, where a tensor's name also cuts the graph.
    inputs = options.inputs if all(":" in name for name in options.inputs or ()) else None
    frozen, function, owner = freeze_saved_model(
        str(source.path),
        inputs,
        options.outputs,
        options.state_as_io,
        tag=options.tag,
        signatures=[options.signature_def] if options.signature_def else None,
        concrete_function=options.concrete_function,
        use_graph_names=options.use_graph_names,
    )

    if inputs is None:
        for name in options.inputs or ():
            frozen.input_named(name)

    def runnable() -> Runnable:
        is_cut = inputs or options.outputs  # Only the graph then has those inputs and outputs.
        return graph_runnable(frozen) if is_cut else function_runnable(frozen, _flat_call(function, owner))

    return OpenedSource(frozen, runnable)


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


def open_keras(model: Any, signature: Any, options: SourceOptions) -> OpenedSource:
    """Trace the model ourselves, because stock tf2onnx loses Keras 3's names and fails on its Sequential."""
    known_inputs = _keras_inputs(model)
    signature = [signature] if isinstance(signature, tf.TensorSpec | dict) else list(signature or known_inputs)
    specs = tf.nest.flatten(signature)
    if not specs:
        raise CtpadError(f"Keras model {model.name!r} does not know its input shape: pass input_signature")
    defaults = [spec.name for spec in known_inputs] if len(known_inputs) == len(specs) else [None] * len(specs)
    input_names = [spec.name or default for spec, default in zip(specs, defaults, strict=True)]

    def call(*args: Any) -> Any:
        inputs = args[0] if len(args) == 1 else list(args)
        structure = getattr(model, "input", None) if len(known_inputs) > 1 else None
        if isinstance(structure, dict) and not isinstance(inputs, dict):
            keys = input_names if set(input_names) == set(structure) else sorted(structure)
            inputs = dict(zip(keys, args, strict=True))
        return model(inputs, training=False)

    output_names = getattr(model, "output_names", None) or []
    is_sequential = known_inputs or hasattr(model, "add")
    if not output_names and is_sequential:
        output_names = [layer.name for layer in model.layers[-1:]]
    return _trace_keras(model, call, signature, input_names, output_names, options)


def _keras_inputs(model: Any) -> list[Any]:
    try:
        tensors = model.inputs or []
    except (AttributeError, ValueError):  # The model is subclassed, or was never connected to an input.
        return []
    return [tf.TensorSpec(tensor.shape, tensor.dtype, tensor._keras_history[0].name) for tensor in tensors]


def _trace_keras(
    model: Any, call: Any, signature: list[Any], inputs: list[Any], outputs: list[str], options: SourceOptions
) -> OpenedSource:
    traced_names: list[str] = []

    def flat_call(*tensors: Any) -> list[Any]:
        with without_cudnn(model):
            result = call(*tf.nest.pack_sequence_as(signature, list(tensors)))
        if isinstance(result, dict) and not any(map(tf.nest.is_nested, result.values())):
            traced_names[:] = map(str, result)
            values = list(result.values())
        else:
            values = tf.nest.flatten(result)
            traced_names[:] = outputs if len(outputs) == len(values) else [f"output_{i}" for i in range(len(values))]
        return list(values)

    names = UniqueNames(set())
    input_names = [names.fresh(given or f"args_{index}") for index, given in enumerate(inputs)]
    pins = {name.removesuffix(":0"): shape for name, shape in (options.shapes or {}).items()}
    specs = [
        tf.TensorSpec(pinned_shape(name, spec.shape, pins[name]) if name in pins else spec.shape, spec.dtype)
        for name, spec in zip(input_names, tf.nest.flatten(signature), strict=True)
    ]
    try:
        with steps_in_the_batch(model):
            concrete = tf.function(flat_call).get_concrete_function(*specs)
    except Exception as error:
        raise CtpadError(f"cannot trace the model: {summary(error)}{_advice_to_pin(input_names, specs)}") from error
    output_names = list(map(names.fresh, traced_names))
    frozen = freeze_function(model.name, model, concrete, (input_names, output_names), options.state_as_io)
    frozen = replace(
        frozen, layers={layer.name: type(layer).__name__ for layer in model._flatten_layers() if layer is not model}
    )
    # The eager model is the truth: a layer can trace to something else, mostly at dynamic sizes.
    return OpenedSource(frozen, lambda: function_runnable(frozen, concrete, flat_call))


def _advice_to_pin(names: list[str], specs: list[Any]) -> str:
    unsized = [name for name, spec in zip(names, specs, strict=True) if not spec.shape.is_fully_defined()]
    if not unsized:
        return ""
    return f' (if the layer needs fixed sizes, pin them with --inputs "{unsized[0]}[...]" or shape_override)'
