"""A user's layer that compares two shapes, and resizes or crops only where they differ.

Python takes one unknown size for equal to another, so a trace at free sizes would always skip that step.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError

LIBRARIES = ("keras.", "tf_keras.", "tensorflow.")


def right_at_odd_sizes(model: Any, trace: Callable[[list[Any]], Any], saved: list[Any], free: list[Any]) -> Any:
    """Return a trace at the `free` specs that has the model's own output shapes at an odd size too, or fails there."""
    plain = trace(free)
    kinds = [type(layer) for layer in model._flatten_layers()]
    if all(kind.__module__.startswith(LIBRARIES) and kind.__name__ != "Lambda" for kind in kinds):
        return plain
    odd = list(map(_at_an_odd_size, saved, free))
    try:
        wanted = [tensor.shape for tensor in trace(odd).outputs]
    except Exception:  # The model itself takes no such size.
        return plain
    if agrees := _gives(plain, odd, wanted):
        return plain
    with suppress(Exception), _unknown_sizes_differ():  # A layer may then compute with a size of None.
        if _gives(cautious := trace(free), odd, wanted):
            return cautious
    if agrees is None:
        return plain
    raise CtpadError(
        f"a layer does something else at the size {odd[0].shape} than at an unknown one, which prevents --any-size. "
        "Let it compute with tf.shape(x), where it now compares x.shape"
    )


def _at_an_odd_size(saved: Any, free: Any) -> Any:
    pairs = enumerate(zip(saved.shape or (), free.shape or (), strict=False))
    sizes = [own or (2 * size + 1 if size and axis else size or 2 + 63 * bool(axis)) for axis, (size, own) in pairs]
    return tf.TensorSpec(sizes or free.shape, free.dtype)


def _gives(function: Any, specs: list[Any], wanted: list[Any]) -> bool | None:
    """Return whether the graph has the `wanted` shapes for such inputs, or None if it fails on them."""
    with tf.Graph().as_default():
        pairs = zip(function.inputs, specs, strict=False)
        fed = {tensor.name: tf.compat.v1.placeholder(spec.dtype, spec.shape) for tensor, spec in pairs}
        try:
            found = tf.import_graph_def(function.graph.as_graph_def(), fed, [item.name for item in function.outputs])
        except ValueError:
            return None
    return all(tensor.shape.is_compatible_with(shape) for tensor, shape in zip(found, wanted, strict=True))


@contextmanager
def _unknown_sizes_differ() -> Iterator[None]:
    equal = tf.TensorShape.__eq__

    def compared(is_equality: bool) -> Callable[[Any, Any], Any]:
        def compare(shape: Any, other: Any) -> Any:
            is_the_users = not sys._getframe(1).f_globals.get("__name__", "").startswith(LIBRARIES)
            result = False if is_the_users and not shape.is_fully_defined() else equal(shape, other)
            return result if result is NotImplemented else result == is_equality

        return compare

    with mock.patch.multiple(tf.TensorShape, __eq__=compared(True), __ne__=compared(False)):
        yield
