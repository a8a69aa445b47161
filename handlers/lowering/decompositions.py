"""TensorFlow ops that have no form in ONNX, written with other TensorFlow ops that do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights
from tf2onnx_ctpad_handlers.lowering.pairs import Tensor
from tf2onnx_ctpad_handlers.lowering.tensor_sizes import TensorSizes


def _has_computed_groups(op: Any, sizes: TensorSizes) -> bool:
    filters, axis = op.inputs[1], 1 if op.get_attr("data_format") == b"NCHW" else 3
    if not filters.shape.rank or not filters.shape[:2].is_fully_defined() or filters.shape[3]:
        return False
    # TensorFlow's own inference assumes one group for a transposed convolution.
    wide = sizes.shape(op.inputs[0].name) if op.type == "Conv2D" else sizes.values(op.inputs[0].name)
    if wide is None or len(wide) != 4:
        return False
    return wide[axis].value is None and wide[axis] != sizes.dimension(filters.name, 2)


def _by_patches(op: Any, sizes: TensorSizes) -> Tensor | None:
    """Conv(x, w) becomes MatMul(w, patches of x), and its transpose an overlap-add of MatMul(w, x).

    StyleGAN2 gives each sample its own filter, by making the batch the groups. In ONNX their number is an attribute.
    """
    if not _has_computed_groups(op, sizes):
        return None
    is_forward, is_first = op.type == "Conv2D", op.get_attr("data_format") == b"NCHW"
    x, filters = op.inputs[0 if is_forward else 2], op.inputs[1]
    kernel = filters.shape[:2]
    taps = math.prod(kernel)
    picks = np.eye(taps, dtype=x.dtype.as_numpy_dtype).reshape(*kernel, 1, taps)
    window = {name: op.get_attr(name) for name in ("strides", "dilations", "padding", "explicit_paddings")}
    window |= {"filter": picks, "data_format": op.get_attr("data_format")}

    def to_first(value: Tensor) -> Tensor:
        return value if is_first else tf.transpose(value, [0, 3, 1, 2])

    def to_own(value: Tensor) -> Tensor:
        return value if is_first else tf.transpose(value, [0, 2, 3, 1])

    def planes(value: Tensor, *leading: Any, like: Tensor) -> Tensor:
        return tf.reshape(value, [*leading, *_sizes(like)[2:]])

    x = to_first(x)
    (batch, channels, *_), (*_, per_group, filter_count) = _sizes(x), _sizes(filters)
    groups = (channels if is_forward else op.inputs[0][1 if is_first else 3]) // per_group
    rows = tf.reshape(tf.transpose(filters, [3, 2, 0, 1]), [groups, filter_count // groups, per_group * taps])
    if is_forward:
        patches = to_first(tf.raw_ops.Conv2D(input=to_own(planes(x, -1, 1, like=x)), **window))
        result = tf.matmul(rows, tf.reshape(patches, [batch, groups, per_group * taps, -1]))
        return to_own(planes(result, batch, filter_count, like=patches))
    patches = tf.matmul(rows, tf.reshape(x, [batch, groups, filter_count // groups, -1]), transpose_a=True)
    patches = to_own(planes(patches, -1, taps, like=x))
    wanted = [tf.shape(patches)[0], *(op.inputs[0][axis] for axis in (1, 2, 3))]
    wanted[1 if is_first else 3] = 1
    result = to_first(tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.stack(wanted), out_backprop=patches, **window))
    return to_own(planes(result, batch, groups * per_group, like=result))


def _sizes(tensor: Tensor) -> list[Any]:
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def _histogram(op: Any, sizes: TensorSizes) -> Tensor:
    values, limits, count = op.inputs
    low, high, bins = (tf.cast(item, tf.float64) for item in (limits[0], limits[1], count))
    offsets = tf.cast(tf.maximum(tf.reshape(values, [-1, 1]), limits[0]), tf.float64) - low
    places = tf.cast(tf.minimum(offsets / (high / bins - low / bins), bins - 1), tf.int32)
    return tf.scatter_nd(places, tf.ones_like(places[:, 0], op.outputs[0].dtype), [count])


def _weighted_bincount(op: Any, sizes: TensorSizes) -> Tensor | None:
    """Stock counts, but takes no weights."""
    values, count, weights = op.inputs
    if weights.shape.num_elements() == 0 or (op.type == "DenseBincount" and values.shape.rank not in (1, 2)):
        return None
    places, bins = tf.minimum(values, count), count + 1  # One more bin takes those that are too large.
    if op.type == "Bincount" or values.shape.rank == 1:
        return tf.scatter_nd(tf.reshape(places, [-1, 1]), tf.reshape(weights, [-1]), [bins])[:-1]
    rows = tf.shape(values, count.dtype)[0]
    places += bins * tf.range(rows)[:, None]
    sums = tf.scatter_nd(tf.reshape(places, [-1, 1]), tf.reshape(weights, [-1]), [rows * bins])
    return tf.reshape(sums, [rows, bins])[:, :-1]


_DECOMPOSITIONS: dict[str, Callable[[Any, TensorSizes], Tensor | None]] = {
    "Conv2D": _by_patches,
    "Conv2DBackpropInput": _by_patches,
    "HistogramFixedWidth": _histogram,
    "Bincount": _weighted_bincount,
    "DenseBincount": _weighted_bincount,
}


def has_work(graph_def: GraphDef, ops_of_the_user: Collection[str]) -> bool:
    """A convolution with stored weights is none, which spares most models the import of their graph."""
    stored = {node.name for node in graph_def.node if node.op in ("Const", "Placeholder")}
    op_types = {
        node.op
        for node in graph_def.node
        if node.op in _DECOMPOSITIONS and not ("Conv" in node.op and graph_defs.node_of(node.input[1]) in stored)
    }
    return bool(op_types) and op_types.isdisjoint(ops_of_the_user)


def lower(
    graph: Any, graph_def: GraphDef, weights: Weights, io_tensors: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    sizes, replaced = TensorSizes(graph), {}
    for op in graph.get_operations():
        with tf.name_scope(f"{op.name}/parts/"):
            if op.type in _DECOMPOSITIONS and (result := _DECOMPOSITIONS[op.type](op, sizes)) is not None:
                replaced[op.outputs[0].name] = result
    return replaced, {}
