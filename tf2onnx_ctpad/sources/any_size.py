"""Freeing the batch and spatial axes of a Keras model that was built at one size.

The model is traced at a second size to find any layer that prevents this. It is not run, since that could change its
state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import tensorflow as tf

from tf2onnx_ctpad.errors import LayerError, summary, warn
from tf2onnx_ctpad.graph.nodes import Shape

Axes = set[tuple[int, int]]  # Each is the index of an input, and one of its axes.
_MOST_CHANNELS = 4  # A longer last axis of a vector or a sequence may be a length.


@dataclass(frozen=True)
class _Call:
    layer: Any
    inputs: list[Shape]
    outputs: list[Shape]


@dataclass
class _Watch:
    calls: list[_Call] = field(default_factory=list)  # A layer comes after those inside it, so the model is last.
    failed: list[Any] = field(default_factory=list)  # The innermost layer comes first.


def freed_specs(model: Any, trace: Callable[[list[Any]], Any], specs: list[Any], kept: Axes) -> list[Any]:
    """Return `specs` with their batch and spatial axes open, except those `kept`. Raise if a layer prevents that."""
    batch, spatial, doubtful = (axes - kept for axes in _fixed_axes(model, specs))
    # An open batch would hide a layer that puts a larger input into it.
    open_batch = {
        (index, 0) for index, spec in enumerate(specs) if (spec.shape.rank or 0) > 2 and spec.shape[0] is None
    }
    probed = _with_sizes(specs, open_batch, lambda size: 2)

    def calls_at(axes: Axes, resized: Callable[[int], int | None]) -> list[_Call]:
        with _watching(model) as watch:
            try:
                trace(_with_sizes(probed, axes, resized))
            except Exception as error:
                if not axes:  # Then no size of ours is at fault.
                    raise
                raise _prevented([*watch.failed, model][0], summary(error)) from error
        return watch.calls

    saved = calls_at(set(), int)
    lengths = {specs[index].shape[axis] for index, axis in spatial}
    alike = {(index, axis) for index, axis in doubtful if specs[index].shape[axis] in lengths}
    free: Axes = set()
    for axes in dict.fromkeys(frozenset(spatial | more) for more in (doubtful, alike, set()) if spatial | more):
        try:
            _require_to_follow(saved, calls_at(set(axes), lambda size: 2 * size))
        except LayerError as error:
            if axes == spatial:
                raise
            if not spatial:
                warn(f"--any-size frees only the batch, since {error}")
        else:
            free = set(axes)
            break
    if batch:
        calls_at(batch, lambda size: size + 1)
    if batch | free:
        calls_at(batch | open_batch | free, lambda size: None)
    return _with_sizes(specs, batch | free, lambda size: None)


def _fixed_axes(model: Any, specs: Sequence[Any]) -> tuple[Axes, Axes, Axes]:
    """Return the batch axes, the spatial axes, and those that may be either a length or features."""
    formats = [layer.data_format for layer in model._flatten_layers() if hasattr(layer, "data_format")]
    batch: Axes = set()
    spatial: Axes = set()
    doubtful: Axes = set()
    for index, spec in enumerate(specs):
        shape = spec.shape.as_list() if spec.shape.rank else []
        channels = 1 if formats[:1] == ["channels_first"] and len(shape) > 2 else len(shape) - 1
        for axis, size in enumerate(shape):
            if size is None:
                continue
            if axis == 0:
                batch.add((index, axis))
            elif axis != channels:
                (doubtful if size == 1 else spatial).add((index, axis))
            elif len(shape) < 4 and size > _MOST_CHANNELS:
                doubtful.add((index, axis))
    return batch, spatial, doubtful


def _with_sizes(specs: Sequence[Any], axes: Axes, resized: Callable[[int], int | None]) -> list[Any]:
    def shape(index: int, spec: Any) -> Any:
        sizes = [resized(size) if (index, axis) in axes else size for axis, size in enumerate(spec.shape or ())]
        return sizes or spec.shape

    return [tf.TensorSpec(shape(index, spec), spec.dtype) for index, spec in enumerate(specs)]


def _prevented(layer: Any, reason: str) -> LayerError:
    return LayerError(
        layer.name,
        f"this {type(layer).__name__} works only at the size that the model was built for, which prevents --any-size: "
        + reason,
    )


def _require_to_follow(saved: list[_Call], larger: list[_Call]) -> None:
    """A layer that has its sizes written into it may still run, and then give a result that nobody meant."""
    fixing = [
        (first, second)
        for first, second in zip(saved, larger, strict=False)
        if first.inputs != second.inputs and _without_batch(first.outputs) == _without_batch(second.outputs)
    ]
    for before, after in zip(saved[-1].outputs, larger[-1].outputs, strict=False):
        if before[:1] != after[:1]:
            layer = next((first.layer for first, second in fixing if first.outputs != second.outputs), saved[-1].layer)
            raise _prevented(layer, "it puts a larger input into the batch axis")
        images = [first.layer for first, _ in fixing if before[1:-1] in [shape[1:-1] for shape in first.outputs]]
        if before == after and images and any((size or 0) > 1 for size in before[1:-1]):
            warn(f"an output keeps its size with --any-size, since the layer {images[0].name!r} gives a fixed one")


def _without_batch(shapes: list[Shape]) -> list[Shape]:
    return [shape[1:] for shape in shapes]


def _shapes(values: Any) -> list[Shape]:
    return [tuple(value.shape) for value in tf.nest.flatten(values) if tf.is_tensor(value) and value.shape.rank]


@contextmanager
def _watching(model: Any) -> Iterator[_Watch]:
    """Record each layer's call. Keras hides its own frames from a traceback, so that cannot name the layer."""
    watch = _Watch()

    def watched(call: Any) -> Any:
        def run(layer: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = call(layer, *args, **kwargs)
            except Exception:
                watch.failed.append(layer)
                raise
            watch.calls.append(_Call(layer, _shapes(args), _shapes(result)))
            return result

        return run

    layers = [item for layer in model._flatten_layers() for item in (layer, *getattr(layer, "operations", ()))]
    with ExitStack() as stack:
        for kind, call in {type(layer): type(layer).__call__ for layer in layers}.items():
            stack.enter_context(mock.patch.object(kind, "__call__", watched(call)))
        yield watch


@contextmanager
def sizes_unchecked(model: Any) -> Iterator[None]:
    """Stop `model`, and each model inside it, from holding its inputs to the shapes that it was built for."""
    with ExitStack() as stack:
        for layer in model._flatten_layers():
            for inner in (layer, getattr(layer, "_functional", None)):  # Keras 3's Sequential keeps its graph there.
                if hasattr(inner, "_run_through_graph") or hasattr(inner, "_run_internal_graph"):
                    stack.enter_context(_overridden(inner, "_manual_input_spec", None))
            if conform := getattr(layer, "_conform_to_reference_input", None):  # Keras 2 sets those shapes again.
                stack.enter_context(_overridden(layer, conform.__name__, functools.partial(_conformed, conform)))
        yield


@contextmanager
def _overridden(layer: Any, name: str, value: Any) -> Iterator[None]:
    fields = vars(layer)
    before = {name: fields[name]} if name in fields else {}
    fields[name] = value
    try:
        yield
    finally:
        del fields[name]
        fields.update(before)


def _conformed(conform: Any, tensor: Any, ref_input: Any) -> Any:
    has_its_rank = tf.is_tensor(tensor) and tensor.shape.rank == ref_input.shape.rank
    return conform(tensor, tf.TensorSpec(tensor.shape, ref_input.dtype) if has_its_rank else ref_input)
