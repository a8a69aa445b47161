"""Freeing the batch and spatial axes of a Keras model that was built at one size.

The model is traced at a second size to find any layer that prevents this. It is not run, since that could change its
state.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.errors import LayerError, summary, warn
from tf2onnx_ctpad.ir.nodes import Shape
from tf2onnx_ctpad.load.layer_calls import Call, Watch, remembers_its_size, watching

Axes = set[tuple[int, int]]  # Each is the index of an input, and one of its axes.
_MOST_CHANNELS = 4  # A longer last axis of a vector or a sequence may be a length.


def freed_specs(model: Any, trace: Callable[[list[Any]], Any], specs: list[Any], kept: Axes) -> list[Any]:
    """Return `specs` with their batch and spatial axes open, except those `kept`. Raise if a layer prevents that."""
    batch, spatial, doubtful = (axes - kept for axes in _fixed_axes(model, specs))
    # An open batch would hide a layer that puts a larger input into it.
    open_batch = {
        (index, 0) for index, spec in enumerate(specs) if (spec.shape.rank or 0) > 2 and spec.shape[0] is None
    }
    probed = _with_sizes(specs, open_batch, lambda size: 2)

    saved: list[Call] = []

    def calls_at(axes: Axes, resized: Callable[[int], int | None]) -> list[Call]:
        with watching(model) as watch:
            try:
                trace(_with_sizes(probed, axes, resized))
            except Exception as error:
                if not axes:  # Then no size of ours is at fault.
                    raise
                raise _prevented(_culprit(watch, saved) or model, summary(error)) from error
        return watch.calls

    saved += calls_at(set(), int)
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
                warn(f"--any-size frees only the batch, since the layer {error.layer!r} takes no other size")
        else:
            free = set(axes)
            break
    if free:
        calls_at(open_batch | free, lambda size: None)
    if batch:
        try:
            calls_at(batch, lambda size: size + 1)
            calls_at(batch | open_batch | free, lambda size: None)
        except LayerError as error:  # A stateful layer has a state for each member of its batch.
            if not free:
                raise
            warn(f"--any-size leaves the batch as it is, since the layer {error.layer!r} takes no other")
            batch = set()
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


def _paired(saved: list[Call], larger: list[Call]) -> list[tuple[Call, Call]]:
    """Match each layer's calls from its last one back. At a new size, Keras 2 first runs a Sequential to build it."""
    waiting: dict[int, list[Call]] = defaultdict(list)
    for call in larger:
        waiting[id(call.layer)].append(call)
    return [(call, waiting[id(call.layer)].pop()) for call in reversed(saved) if waiting[id(call.layer)]][::-1]


def _fixing(saved: list[Call], larger: list[Call]) -> list[tuple[Call, Call]]:
    """Return the calls whose results keep their size although their inputs grow."""
    return [
        (first, second)
        for first, second in _paired(saved, larger)
        if first.inputs != second.inputs and _without_batch(first.outputs) == _without_batch(second.outputs)
    ]


def _culprit(watch: Watch, saved: list[Call]) -> Any:
    """Return the layer that failed, or else the one that resized one of its inputs to a fixed size."""
    if not watch.failed:
        return None
    sizes = [shape[1:-1] for shape in watch.failed[0].inputs if any((size or 0) > 1 for size in shape[1:-1])]
    resizing = [call for call, _ in _fixing(saved, watch.calls) if any(own[1:-1] in sizes for own in call.outputs)]
    return [*resizing, watch.failed[0]][0].layer


def _misshapes(image: tuple[Shape, Shape], before: Shape, after: Shape) -> bool:
    """Return whether a result that was in proportion to the `image` puts the further pixels along another axis."""
    grown = [axis for axis, (old, new) in enumerate(zip(*image, strict=True)) if old != new]
    if not grown or not len(before) == len(after) == len(image[0]) or None in (*before, *after):
        return False
    is_image = len({Fraction(before[axis] or 0, image[0][axis] or 1) for axis in grown}) == 1
    stays = any(before[axis] == after[axis] != 1 for axis in grown)
    takes_the_rest = any((new or 0) > 3 * (old or 0) for old, new in zip(before[1:], after[1:], strict=True))
    return is_image and stays and takes_the_rest


def _maps_images(call: Call) -> bool:
    """Flatten and global pooling have a data format too, but treat all positions alike."""
    ranks = [len(shape) for shape in (*call.inputs[:1], *call.outputs[:1])]
    return hasattr(call.layer, "data_format") and len(ranks) == 2 and ranks[0] == ranks[1]


def _require_to_follow(saved: list[Call], larger: list[Call]) -> None:
    """A layer that has its sizes written into it may still run, and then give a result that nobody meant."""
    images = list(zip(saved[-1].inputs, larger[-1].inputs, strict=True))
    used_as_images = [*(call.inputs[0] for call in larger if _maps_images(call)), *larger[-1].outputs]
    for first, second in _paired(saved, larger):
        for before, after in zip(first.outputs, second.outputs, strict=False):
            if after in used_as_images and any(_misshapes(image, before, after) for image in images):
                raise _prevented(first.layer, f"at twice that size it gives {list(after)} in place of {list(before)}")
        if first.inputs != second.inputs and remembers_its_size(first, second):
            raise _prevented(first.layer, "its `build` stores that size, and its `call` uses it")
    fixing = _fixing(saved, larger)
    for before, after in zip(saved[-1].outputs, larger[-1].outputs, strict=False):
        if before[:1] != after[:1]:
            layer = next((first.layer for first, second in fixing if first.outputs != second.outputs), saved[-1].layer)
            raise _prevented(layer, "it puts a larger input into the batch axis")
        layers = [first.layer for first, _ in fixing if before[1:-1] in [shape[1:-1] for shape in first.outputs]]
        if before == after and layers and any((size or 0) > 1 for size in before[1:-1]):
            warn(f"an output keeps its size with --any-size, since the layer {layers[0].name!r} gives a fixed one")


def _without_batch(shapes: list[Shape]) -> list[Shape]:
    return [shape[1:] for shape in shapes]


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
