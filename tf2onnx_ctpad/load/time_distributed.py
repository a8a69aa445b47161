"""Tracing Keras 3's TimeDistributed over an unknown number of steps.

Keras builds a loop for that, and some of its releases count the steps along the batch axis. Steps are independent, so
we put them in the batch, as Keras 2 does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf


@contextmanager
def steps_in_the_batch(model: Any) -> Iterator[None]:
    layers = [layer for layer in model._flatten_layers() if _is_stock_wrapper(layer)]
    for layer in layers:
        vars(layer)["call"] = partial(_call, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _is_stock_wrapper(layer: Any) -> bool:
    is_keras_3 = type(layer).__module__.startswith("keras.") and hasattr(layer, "_call_has_training_arg")
    return is_keras_3 and type(layer).__name__ == "TimeDistributed" and "call" not in vars(layer)


def _call(wrapper: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    inner = wrapper.layer
    if inputs.shape[1] is not None or any(getattr(layer, "stateful", False) for layer in inner._flatten_layers()):
        return type(wrapper).call(wrapper, inputs, training=training, mask=mask)
    options = {"training": training} if inner._call_has_training_arg else {}
    if mask is not None and inner._call_has_mask_arg:
        options["mask"] = tf.reshape(mask, [-1, *_sizes(mask)[2:]])
    result = inner.call(tf.reshape(inputs, [-1, *_sizes(inputs)[2:]]), **options)
    return tf.reshape(result, [*_sizes(inputs)[:2], *_sizes(result)[1:]])


def _sizes(value: Any) -> list[Any]:
    return [tf.shape(value)[axis] if size is None else size for axis, size in enumerate(value.shape)]
