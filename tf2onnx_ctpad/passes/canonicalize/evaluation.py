"""Computing a node from constant inputs with NumPy: the ops that weights and shapes go through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.ir.nodes import STANDARD_DOMAINS, Array, attribute, is_kind
from tf2onnx_ctpad.ir.weights import LARGE
from tf2onnx_ctpad.shapes.expressions import UNLIMITED
from tf2onnx_ctpad.shapes.traits import Kind

_CASTS = {*range(TensorProto.FLOAT, TensorProto.BFLOAT16)} - {TensorProto.STRING}


def can_evaluate(node: NodeProto) -> bool:
    is_odd_cast = node.op_type == "Cast" and attribute(node, "to") not in _CASTS
    return node.domain in STANDARD_DOMAINS and node.op_type in _OPERATIONS and not is_odd_cast


def evaluate(node: NodeProto, inputs: Sequence[Array | None]) -> Array | None:
    """Return the node's result, or None if that fails or would make the model larger. An omitted input is None."""
    given = [value for value in inputs if value is not None]
    if any(value.dtype.kind not in "fiub" for value in given):
        return None
    most = max(LARGE, sum(value.size for value in given))
    try:
        if is_kind(node, Kind.ELEMENTWISE) and np.broadcast(*given).size > most:  # It must not even be allocated.
            return None
        with np.errstate(all="ignore"):
            result = np.asarray(_OPERATIONS[node.op_type](node, *inputs))
    except (ValueError, IndexError, TypeError):
        return None  # The runtime will say what is wrong, if this node is ever reached.
    return result if result.size <= most else None


def _axes(node: NodeProto, given: Array | None) -> tuple[int, ...] | None:
    return tuple(attribute(node, "axes", ()) if given is None else given.tolist()) or None


def _reshape(node: NodeProto, value: Array, target: Array) -> Array:
    keeps_zeros = attribute(node, "allowzero", 0)
    return value.reshape([size if size or keeps_zeros else value.shape[axis] for axis, size in enumerate(target)])


def _slice(node: NodeProto, value: Array, *bounds: Array | None) -> Array:
    names = ("starts", "ends", "axes", "steps")
    lists = {name: attribute(node, name) for name in names}
    lists |= {name: given.tolist() for name, given in zip(names, bounds, strict=False) if given is not None}
    count = len(lists["starts"])
    index = [slice(None)] * value.ndim
    axes, steps = lists["axes"] or range(count), lists["steps"] or [1] * count
    for axis, start, end, step in zip(axes, lists["starts"], lists["ends"], steps, strict=True):
        if step < 0 and (start < -value.shape[axis] or end >= UNLIMITED):
            raise ValueError("onnxruntime clamps these bounds differently from Python")
        index[axis] = slice(start, end, step)
    return value[tuple(index)]


def _divide(node: NodeProto, left: Array, right: Array) -> Array:
    if left.dtype.kind == "f":
        return np.asarray(left / right)
    return np.asarray((left - np.fmod(left, right)) // right)  # This rounds toward zero.


def _filled(node: NodeProto, shape: Array) -> Array:
    given = attribute(node, "value")
    value = np.zeros((), np.float32) if given is None else numpy_helper.to_array(given).reshape(())
    return np.broadcast_to(value, shape.tolist())


def _clip(node: NodeProto, value: Array, low: Array | None = None, high: Array | None = None) -> Array:
    low, high = (attribute(node, name, given) for name, given in (("min", low), ("max", high)))
    return np.asarray(np.clip(value, low, high), value.dtype)


def _range(node: NodeProto, start: Array, limit: Array, step: Array) -> Array:
    if start % 1 or step % 1 or not step or not abs(limit) + abs(start) < LARGE:
        raise ValueError("runtimes round a fraction differently, and a long range would make the model larger")
    return np.asarray(np.arange(start.item(), limit.item(), step.item()), start.dtype)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: function(*inputs)


_OPERATIONS: dict[str, Any] = {
    "Add": _plain(np.add),
    "Sub": _plain(np.subtract),
    "Mul": _plain(np.multiply),
    "Div": _divide,
    "Neg": _plain(np.negative),
    "Floor": _plain(np.floor),
    "Round": _plain(np.rint),
    "Sqrt": _plain(np.sqrt),
    "Reciprocal": _plain(np.reciprocal),
    "Equal": _plain(np.equal),
    "Less": _plain(np.less),
    "Greater": _plain(np.greater),
    "LessOrEqual": _plain(np.less_equal),
    "GreaterOrEqual": _plain(np.greater_equal),
    "And": _plain(np.logical_and),
    "Or": _plain(np.logical_or),
    "Not": _plain(np.logical_not),
    "Where": _plain(np.where),
    "Max": lambda node, *inputs: np.maximum.reduce(np.broadcast_arrays(*inputs)),
    "Min": lambda node, *inputs: np.minimum.reduce(np.broadcast_arrays(*inputs)),
    "Mod": lambda node, left, right: (np.fmod if attribute(node, "fmod", 0) else np.mod)(left, right),
    "Cast": lambda node, value: value.astype(helper.tensor_dtype_to_np_dtype(attribute(node, "to")), copy=False),
    "Clip": _clip,
    "Concat": lambda node, *inputs: np.concatenate(inputs, attribute(node, "axis")),
    "ConstantOfShape": _filled,
    "Expand": lambda node, value, shape: np.broadcast_to(value, np.broadcast_shapes(value.shape, shape.tolist())),
    "Gather": lambda node, value, indices: np.take(value, indices, attribute(node, "axis", 0)),
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, value, axes=None: np.squeeze(value, _axes(node, axes)),
    "Unsqueeze": lambda node, value, axes=None: np.expand_dims(value, _axes(node, axes) or ()),
    "Transpose": lambda node, value: value.transpose(attribute(node, "perm")),
}
