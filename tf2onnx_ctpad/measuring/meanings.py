"""Telling whether an output is a label map, class scores, an image or a sound, by the ops that make it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from tf2onnx_ctpad.graph.nodes import Array, attribute, channels_first, channels_last, is_kind, is_op
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.measuring import onnx_outputs
from tf2onnx_ctpad.measuring.measures import CLASS_MEASURES, Meaning
from tf2onnx_ctpad.symbolic.traits import PRODUCTS, SELECTING, Kind

CLEARLY = 3
_MIXED = "heads of different kinds"
_KEEPING = (*SELECTING, Kind.RESIZE, Kind.PAD, Kind.QUANTIZER)  # What these give means what their input does.
_DECIDING = ("ArgMax", "ArgMin", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal", "And", "Or", "Not")
_SCORING = ("Softmax", "LogSoftmax", "Hardmax")
_BOUNDING = ("Tanh", "Clip", "Relu", "Min", "Max")  # These end a generator, and never a classifier.
_PEAKS = {"Sigmoid": 1.0, "Tanh": 2.0}
_MOST_CHANNELS = 16  # Where nothing shows an output's channels, a longer axis is taken for a spatial one.


def meanings_of(scope: Scope, examples: Mapping[str, Array]) -> dict[str, Meaning]:
    return {name: _meaning(scope, name, value) for name, value in examples.items() if value.dtype.kind in "fiub"}


def suitability(scope: Scope, name: str, meaning: Meaning, measure: str) -> int:
    """Rate `measure` for an output: 3 clearly suits it, 2 may, 1 can be read into it, and 0 makes no sense."""
    origin = _origin(scope, name)
    if measure not in meaning.measures:
        return int(origin not in _DECIDING)
    # A Sigmoid more often ends a mask than an image, and a linear layer more often an image than scores.
    has_classes = not meaning.ratios or origin == "Sigmoid"
    return CLEARLY if has_classes == (measure in CLASS_MEASURES) else 2


def is_mixed(scope: Scope, name: str) -> bool:
    """Return whether an output joins heads of different kinds, so that no one reading covers all its channels."""
    return _origin(scope, name) == _MIXED


def _meaning(scope: Scope, name: str, example: Array) -> Meaning:
    origin = _origin(scope, name)
    if example.dtype.kind == "f":
        is_label = origin in _DECIDING and bool((example == example.round()).all())
    else:
        is_label = origin in _DECIDING or not onnx_outputs.is_rounded(scope, name)
    if is_label:
        return Meaning("labels")
    axis = _channel_axis(scope, name, example, origin)
    if origin in _SCORING:
        return Meaning("scores", axis if axis is not None else -1 if example.ndim else None)
    is_unbatched = example.ndim == 3 and (axis is None or min(example.shape[:2]) > _MOST_CHANNELS >= example.shape[2])
    is_image = example.ndim > 3 or is_unbatched
    peak = _PEAKS.get(_origin(scope, name, scales=False))
    if example.dtype.kind != "f":
        peak = float(np.iinfo(example.dtype).max) - float(np.iinfo(example.dtype).min)
    meaning = Meaning(None, axis, ("psnr",) if is_image else ("snr",), peak)
    if origin == "Sigmoid":
        return replace(meaning, classes="masks")
    may_be_logits = is_image and axis is not None and example.shape[axis] > 1 and origin not in _BOUNDING
    return replace(meaning, classes="scores") if may_be_logits else meaning


def with_measure(meaning: Meaning, measure: str, example: Array) -> Meaning:
    if measure in meaning.measures:
        return meaning
    if measure not in CLASS_MEASURES:
        return replace(meaning, ratios=(*meaning.ratios, measure))
    if meaning.axis and example.shape[meaning.axis] > 1:
        return replace(meaning, classes="scores")
    is_signed = example.min(initial=0) < -min(float(example.max(initial=0)) / 4, 0.5)  # A mask may overshoot a little.
    return replace(meaning, classes="signed masks" if is_signed else "masks")


def _lineage(scope: Scope, name: str) -> Iterator[NodeProto]:
    """Yield the nodes that lead to `name`, nearest first, along the first input that is not a constant."""
    node = scope.producer(name)
    while node is not None:
        yield node
        node = scope.producer(next((item for item in node.input if item and not scope.is_stored(item)), ""))


def _origin(scope: Scope, name: str, scales: bool = True) -> str:
    """Return the op that gives the output its meaning. With `scales`, a constant factor is seen through."""
    for node in _lineage(scope, name):
        if is_kind(node, Kind.CONCAT):
            heads = {_origin(scope, item, scales) for item in node.input if not scope.is_stored(item)}
            if heads and heads <= {"Sigmoid", "Softmax"}:  # Probabilities of several heads can only be cut at a half.
                return "Sigmoid"
            return heads.pop() if len(heads) == 1 else _MIXED
        is_scale = scales and is_op(node, "Mul") and any(map(scope.is_stored, node.input))
        if not (is_kind(node, *_KEEPING) or is_op(node, "Identity", "Cast", "Round") or is_scale):
            return str(node.op_type)
    return ""


def _channel_axis(scope: Scope, name: str, example: Array, origin: str) -> int | None:
    rank = example.ndim
    if rank < 3:
        return -1 if rank == 2 and origin in _SCORING else None
    for node in _lineage(scope, name):
        perm = attribute(node, "perm") if is_op(node, "Transpose") else None
        if perm == channels_last(rank) or is_kind(node, Kind.MATRIX_PRODUCT):
            return -1
        if perm == channels_first(rank) or is_kind(node, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION):
            return 1
        if perm or is_op(node, "Reshape", "Squeeze", "Unsqueeze", "Gather") or is_kind(node, Kind.REDUCTION):
            break
    layer = next((node for node in _lineage(scope, name) if is_kind(node, *PRODUCTS)), None)
    if layer is not None and (shape := scope.sizes.shape(layer.output[0])):
        count = shape[-1 if is_kind(layer, Kind.MATRIX_PRODUCT) else 1].value
        if len(axes := [axis for axis in (1, -1) if example.shape[axis] == count]) == 1 and rank > 3:
            return axes[0]
    axis = 1 if example.shape[1] < example.shape[-1] else -1
    return axis if rank > 3 or example.shape[axis] <= _MOST_CHANNELS else None
