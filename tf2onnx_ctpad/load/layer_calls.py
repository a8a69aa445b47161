"""Recording the calls of a Keras model's layers as it is traced."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import tensorflow as tf

from tf2onnx_ctpad.ir.nodes import Shape
from tf2onnx_ctpad.load.odd_sizes import LIBRARIES


@dataclass(frozen=True)
class Call:
    layer: Any
    arguments: Any  # The positional and the keyword ones, with a spec for each tensor.
    inputs: list[Shape]
    outputs: list[Shape]


@dataclass
class Watch:
    calls: list[Call] = field(default_factory=list)  # A layer comes after those inside it, so the model is last.
    failed: list[Call] = field(default_factory=list)  # The innermost layer comes first.


@contextmanager
def watching(model: Any) -> Iterator[Watch]:
    """Record each layer's call. Keras hides its own frames from a traceback, so that cannot name the layer."""
    watch = Watch()

    def watched(call: Any) -> Any:
        def run(layer: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = tf.nest.map_structure(_spec_of, (args, kwargs))
            try:
                result = call(layer, *args, **kwargs)
            except Exception:
                watch.failed.append(Call(layer, arguments, _shapes(args), []))
                raise
            watch.calls.append(Call(layer, arguments, _shapes(args), _shapes(result)))
            return result

        return run

    layers = [item for layer in model._flatten_layers() for item in (layer, *getattr(layer, "operations", ()))]
    with ExitStack() as stack:
        for kind, call in {type(layer): type(layer).__call__ for layer in layers}.items():
            stack.enter_context(mock.patch.object(kind, "__call__", watched(call)))
        yield watch


def _spec_of(value: Any) -> Any:
    return tf.TensorSpec(value.shape, value.dtype) if isinstance(value, tf.Tensor) else value


def _shapes(values: Any) -> list[Shape]:
    return [tuple(value.shape) for value in tf.nest.flatten(values) if tf.is_tensor(value) and value.shape.rank]


def remembers_its_size(saved: Call, larger: Call) -> bool:
    """Return whether a user's layer would compute otherwise on the larger input, had it been built for that."""
    layer = saved.layer
    if getattr(type(layer), "build", tf.function).__module__.startswith(LIBRARIES):
        return False
    with suppress(Exception):  # Not every layer can be made again from its configuration.
        copy, control = (type(layer).from_config(layer.get_config()) for _ in range(2))
        differs = _steps(copy, larger) != _steps(layer, larger)
        # Weights that follow the size, and that the layer then resizes, are as its author meant them.
        has_its_weights = [tuple(item.shape) for item in copy.weights] == [tuple(item.shape) for item in layer.weights]
        return differs and has_its_weights and _steps(control, saved) == _steps(layer, saved)
    with suppress(Exception):
        before, after = (_numbers_stored(layer, call) for call in (saved, larger))
        steps = _steps(layer, larger)
        with mock.patch.dict(vars(layer), {key: value for key, value in after.items() if before.get(key) != value}):
            return _steps(layer, larger) != steps
    return False


def _numbers_stored(layer: Any, call: Call) -> dict[str, Any]:
    """Return the numbers and shapes that `build` would store for this call. It runs on a stand-in for the layer."""
    stand_in: Any = mock.MagicMock()
    stand_in.__class__ = type(layer)  # `super()` asks for that.
    stand_in.__dict__.update({key: value for key, value in vars(layer).items() if _is_plain(value)})
    shapes = tf.nest.map_structure(lambda spec: getattr(spec, "shape", None), list(call.arguments[0]))
    count = len(inspect.signature(type(layer).build).parameters) - 1
    type(layer).build(stand_in, *shapes[:count])
    return {key: value for key, value in vars(stand_in).items() if key in vars(layer) and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, numbers.Number | str | tf.TensorShape | None)


def _steps(layer: Any, call: Call) -> list[Any]:
    """Return each op that `layer` traces to, with its shapes and any small constant."""
    leaves = tf.nest.flatten(call.arguments)

    def run(*tensors: Any) -> Any:
        fed = iter(tensors)
        values = [next(fed) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
        args, kwargs = tf.nest.pack_sequence_as(call.arguments, values)
        return layer(*args, **kwargs)

    specs = [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec)]
    tf.function(run).get_concrete_function(*specs)  # This builds the layer.
    graph = tf.function(run).get_concrete_function(*specs).graph
    return [(op.type, [str(item.shape) for item in op.outputs], _sizes_in(op)) for op in graph.get_operations()]


def _sizes_in(op: Any) -> str:
    """A larger constant may be drawn at random, and would then differ in any copy."""
    is_small = op.type == "Const" and op.outputs[0].shape.num_elements() <= 8
    return str(tf.get_static_value(op.outputs[0])) if is_small else ""
