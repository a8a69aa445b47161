"""A `Spec` as a TensorFlow function."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from lab.cases.layer_space import Array, Spec


def _layer(spec: Spec, x: Any, sizes: Any) -> Any:
    rank, shape = spec.rank, tf.shape(x)
    filters: Any = spec.weights.transpose(*range(2, rank + 2), 1, 0)
    if spec.depthwise:
        filters = filters.reshape(*spec.kernel, spec.groups, -1)
    if spec.filter_kind == "computed":  # the same values, behind ops that no constant folder can remove
        filters = tf.constant(filters) * tf.cast(tf.minimum(shape[0], 1), spec.dtype)

    out: list[Any] = list(spec.out)
    if spec.knowledge == "any size":
        axes = zip(range(2 if spec.channels_first else 1, rank + 2), spec.sizes, spec.strides, spec.out, strict=False)
        out = [shape[axis] * stride + (wanted - size * stride) for axis, size, stride, wanted in axes]
    elif spec.knowledge == "size as input":
        out = [sizes[axis] for axis in range(rank)]
    requested = tf.stack(spec.shape(shape[0], spec.out_channels, out))

    letters = "DHW"[-rank:]
    layout = f"NC{letters}" if spec.channels_first else f"N{letters}C"
    padding: Any = spec.shape([0, 0], [0, 0], map(list, spec.explicit)) if spec.padding == "EXPLICIT" else spec.padding
    strides, dilations = spec.shape(1, 1, spec.strides), spec.shape(1, 1, spec.dilations)
    if spec.depthwise:
        y = tf.nn.depthwise_conv2d_backprop_input(requested, filters, x, strides, padding, layout, dilations)
    else:
        y = getattr(tf.nn, f"conv{rank}d_transpose")(x, filters, requested, strides, padding, layout, dilations)
    return y if spec.bias is None else tf.nn.bias_add(y, spec.bias, "NC..." if spec.channels_first else "N...C")


def build(spec: Spec) -> tuple[Any, list[Any]]:
    """The function and its signature."""
    fixed_sizes = spec.knowledge in ("static", "any batch")
    batch = spec.batch if spec.knowledge == "static" else None
    shape = spec.shape(batch, spec.in_channels, spec.sizes if fixed_sizes else [None] * spec.rank)
    signature = [tf.TensorSpec(shape, spec.dtype, "x")]
    if spec.knowledge == "size as input":
        signature.append(tf.TensorSpec([spec.rank], tf.int32, "sizes"))

    def function(x: Any, sizes: Any = None) -> Any:
        always = tf.reduce_max(tf.cast(x, tf.float32)) > -2  # true for our inputs, but not provably so
        if spec.nesting == "cond":
            return tf.cond(always, lambda: _layer(spec, x, sizes), lambda: _layer(spec, -x, sizes))
        if spec.nesting == "map_fn":
            return tf.map_fn(lambda item: _layer(spec, item[None], sizes)[0], x)
        if spec.nesting == "while":
            start, free = (
                (0, tf.zeros([1] * (spec.rank + 2), spec.dtype)),
                (tf.TensorShape([]), tf.TensorShape([None] * (spec.rank + 2))),
            )
            return tf.while_loop(
                lambda i, _: i < tf.cast(always, tf.int32), lambda i, _: (i + 1, _layer(spec, x, sizes)), start, free
            )[1]
        return _layer(spec, x, sizes)

    return tf.function(function, autograph=False), signature


def tensorflow_output(spec: Spec) -> Array:
    """The bare layer on the plain CPU kernels, or under XLA where they refuse it."""
    needs_xla = spec.channels_first or max(spec.dilations) > 1 or (spec.groups > 1 and not spec.depthwise)
    feed = spec.feed()
    with tf.device("/cpu:0"):
        function = tf.function(lambda x: _layer(spec, x, feed.get("sizes")), jit_compile=needs_xla, autograph=False)
        return np.asarray(function(feed["x"]))
