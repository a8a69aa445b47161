"""Keras models as sources. We trace them ourselves, since stock loses Keras 3's names and fails on its Sequential."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad.load.any_size import freed_specs, sizes_unchecked
from tf2onnx_ctpad.load.cudnn import without_cudnn
from tf2onnx_ctpad.load.odd_sizes import right_at_odd_sizes
from tf2onnx_ctpad.load.opened import OpenedSource
from tf2onnx_ctpad.load.running import function_runnable
from tf2onnx_ctpad.load.spec import SourceOptions
from tf2onnx_ctpad.load.time_distributed import steps_in_the_batch
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad_handlers.freezing.loaders import freeze_function
from tf2onnx_ctpad_handlers.freezing.pinning import pinned_shape


def require_tensorflow_backend(keras: Any) -> None:
    if hasattr(keras, "ops") and (backend := keras.backend.backend()) != "tensorflow":
        raise CtpadError(
            f"Keras runs on its {backend} backend here, and we convert from TensorFlow's. Save the model with "
            'model.save("model.keras"), and run: tf2onnx-ctpad convert model.keras -o model.onnx'
        )


def open_keras(model: Any, signature: Any, options: SourceOptions) -> OpenedSource:
    if hasattr(model, "stateless_call"):
        require_tensorflow_backend(sys.modules["keras"])
    known_inputs = _keras_inputs(model)
    signature = [signature] if isinstance(signature, tf.TensorSpec | dict) else list(signature or known_inputs)
    signature = signature or _inputs_of_a_subclass(model, options)
    specs = tf.nest.flatten(signature)
    if not specs:
        raise CtpadError(
            f'Keras model {model.name!r} does not know its input shape: give it as in --inputs "x[{_example(model)}]", '
            "or in Python pass input_signature"
        )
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


def _example(model: Any) -> str:
    """Return a shape that the model's first kernel takes."""
    layer = next(
        (layer for layer in model._flatten_layers() if vars(layer).get("built") and hasattr(layer, "kernel")), None
    )
    if layer is None:
        return "-1,HEIGHT,WIDTH,CHANNELS"
    sizes = layer.kernel.shape
    return "-1," * (len(sizes) - 1) + str(sizes[-1 if "Transpose" in type(layer).__name__ else -2])


def _keras_inputs(model: Any) -> list[Any]:
    try:
        tensors = model.inputs or []
    except (AttributeError, ValueError):  # The model is subclassed, or was never connected to an input.
        return []
    return [tf.TensorSpec(tensor.shape, tensor.dtype, tensor._keras_history[0].name) for tensor in tensors]


def _inputs_of_a_subclass(model: Any, options: SourceOptions) -> list[Any]:
    """Return float32 inputs of the shapes that the user gave, or else of the one that the model was built for."""
    if options.shapes:
        return [
            tf.TensorSpec([None] * len(shape), name=name.removesuffix(":0")) for name, shape in options.shapes.items()
        ]
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    is_single = shape and all(size is None or isinstance(size, int) for size in shape)
    return [tf.TensorSpec([None, *shape[1:]], name="input")] if is_single else []


def _trace_keras(
    model: Any, call: Any, signature: list[Any], inputs: list[Any], outputs: list[str], options: SourceOptions
) -> OpenedSource:
    traced_names: list[str] = []

    def flat_call(*tensors: Any) -> list[Any]:
        with without_cudnn(model), sizes_unchecked(model) if options.any_size else nullcontext():
            result = call(*tf.nest.pack_sequence_as(signature, list(tensors)))
        if isinstance(result, dict) and not any(map(tf.nest.is_nested, result.values())):
            traced_names[:] = map(str, result)
            values = list(result.values())
        else:
            values = tf.nest.flatten(result)
            traced_names[:] = outputs if len(outputs) == len(values) else [f"output_{i}" for i in range(len(values))]
        return list(values)

    def trace(specs: list[Any]) -> Any:
        with steps_in_the_batch(model), _named_as_scopes(model):
            return tf.function(flat_call).get_concrete_function(*specs)

    names = UniqueNames(set())
    input_names = [names.fresh(given or f"args_{index}") for index, given in enumerate(inputs)]
    pins = {name.removesuffix(":0"): shape for name, shape in (options.shapes or {}).items()}
    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in tf.nest.flatten(signature)]
    as_saved = specs
    saved = [tuple(spec.shape) if options.any_size and spec.shape.rank else None for spec in specs]
    try:
        if options.any_size:
            kept = {
                (index, axis)
                for index, (name, spec) in enumerate(zip(input_names, specs, strict=True))
                for axis, (pin, size) in enumerate(zip(pins.get(name, ()), spec.shape or (), strict=False))
                if pin == size
            }
            specs = freed_specs(model, trace, specs, kept)
        specs = [
            tf.TensorSpec(pinned_shape(name, spec.shape, pins[name]), spec.dtype) if name in pins else spec
            for name, spec in zip(input_names, specs, strict=True)
        ]
        concrete = right_at_odd_sizes(model, trace, as_saved, specs) if options.any_size else trace(specs)
    except CtpadError:
        raise
    except Exception as error:
        advice = _advice_on(error, input_names, specs)
        raise CtpadError(f"cannot trace the model: {summary(error)}{advice}") from error
    output_names = list(map(names.fresh, traced_names))
    frozen = freeze_function(model.name, model, concrete, (input_names, output_names), options.state_as_io)
    layers = [layer for layer in model._flatten_layers() if layer is not model]
    frozen = replace(frozen, layers={_scope_name(layer.name): type(layer).__name__ for layer in layers})

    def runnable() -> Runnable:
        # The eager model is the truth: a layer can trace to something else, mostly at dynamic sizes.
        eager = function_runnable(frozen, concrete, flat_call)
        shapes = dict(zip(input_names, saved, strict=True))
        return replace(eager, inputs=[replace(item, saved_shape=shapes.get(item.name)) for item in eager.inputs])

    return OpenedSource(frozen, runnable)


def _scope_name(name: str) -> str:
    letters = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_.>/-]", "_", letters)


@contextmanager
def _named_as_scopes(model: Any) -> Iterator[None]:
    """Keras takes any name for a layer, but a graph's scope takes no space or accent, nor at its root a first `_`."""
    before = [(vars(layer), key, layer.name) for layer in model._flatten_layers() for key in ("name", "_name")]
    before = [(fields, key, name) for fields, key, name in before if key in fields]
    for fields, key, name in before:
        fields[key] = _scope_name(name).lstrip("_>/-" if fields is vars(model) else "") or "model"
    try:
        yield
    finally:
        for fields, key, name in before:
            fields[key] = name


def _advice_on(error: Exception, names: list[str], specs: list[Any]) -> str:
    if "is not defined" in str(error):
        return " (if a Lambda layer uses that name, add --import FILE, with the Python file that defines it)"
    unsized = [name for name, spec in zip(names, specs, strict=True) if not spec.shape.is_fully_defined()]
    if not unsized:
        return ""
    return f' (if the layer needs fixed sizes, pin them with --inputs "{unsized[0]}[...]" or shape_override)'
