"""A user's layer that compares two shapes, and resizes or crops only where they differ.

Python takes one unknown size for equal to another, so a trace at free sizes would always skip that step.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError

LIBRARIES = ("keras.", "tf_keras.", "tensorflow.")


def right_at_odd_sizes(model: Any, trace: Callable[[list[Any]], Any], saved: list[Any], free: list[Any]) -> Any:
    """Return a trace at the `free` specs that has the model's own output shapes at an odd size too, or fails there."""
    plain = trace(free)
    kinds = [type(layer) for layer in model._flatten_layers()]
    if all(kind.__module__.startswith(LIBRARIES) and kind.__name__ != "Lambda" for kind in kinds):
        return plain
    odd, as_built = ([_sized(*pair, more) for pair in zip(saved, free, strict=True)] for more in (1, 0))
    try:
        wanted = [tensor.shape for tensor in trace(odd).outputs]
    except Exception:  # The model itself takes no such size.
        return plain
    with suppress(Exception):  # A layer may compute with a size of None.
        with _unknown_sizes_differ():
            cautious = trace(free)
        if _ops(cautious) != _ops(plain) and all(_agree(cautious, trace(specs), specs) for specs in (odd, as_built)):
            return cautious
    if _may_give(plain, odd, wanted):
        return plain
    raise CtpadError(
        f"a layer does something else at the size {odd[0].shape} than at an unknown one, which prevents --any-size. "
        "Let it compute with tf.shape(x), where it now compares x.shape"
    )


def _sized(saved: Any, free: Any, more: int) -> Any:
    """Return the spec with its free sizes as they were saved, and its spatial ones `more` than that."""
    pairs = enumerate(zip(saved.shape or (), free.shape or (), strict=False))
    sizes = [own or ((size or 64) + more if axis else size or 2) for axis, (size, own) in pairs]
    return tf.TensorSpec(sizes or free.shape, free.dtype)


def _ops(function: Any) -> list[str]:
    return [op.type for op in function.graph.get_operations()]


def _agree(function: Any, exact: Any, specs: list[Any]) -> bool:
    """Run both from the model's present state, and leave that as it was."""
    feed = [tf.cast(np.random.default_rng(0).random(spec.shape), spec.dtype) for spec in specs]
    state, results = [(item, item.numpy()) for item in exact.variables if not item.trainable], []
    for run in (function, exact):
        try:
            results.append([tensor.numpy() for tensor in run(*feed)])
        finally:
            for variable, value in state:
                variable.assign(value)
    return all(
        one.shape == other.shape and np.allclose(one, other, 0, 1e-3 * np.abs(other).max())
        for one, other in zip(*results, strict=True)
    )


def _may_give(function: Any, specs: list[Any], wanted: list[Any]) -> bool:
    """Return whether the graph can have the `wanted` shapes for such inputs, or else fails on them."""
    with tf.Graph().as_default():
        pairs = zip(function.inputs, specs, strict=False)
        fed = {tensor.name: tf.compat.v1.placeholder(spec.dtype, spec.shape) for tensor, spec in pairs}
        try:
            found = tf.import_graph_def(function.graph.as_graph_def(), fed, [item.name for item in function.outputs])
        except ValueError:
            return True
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
