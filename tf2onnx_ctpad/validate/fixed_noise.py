"""Giving two forms of one ONNX model the same random numbers, so that their values can be compared one by one.

    RandomNormalLike(x)  ->  Reshape(Gather(noise, Range(Size(x)) % len(noise)), Shape(x))

Statistics cannot judge a model whose output's length depends on the draw, as in speech synthesis.
"""

from __future__ import annotations

import zlib

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import all_nodes, attribute, is_op, label, standard_opset, traits_of
from tf2onnx_ctpad.ir.scope import Scope

_REPLACEABLE = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 65521  # It is prime, so the noise repeats along no axis of a usual size.


def with_fixed_noise(first: OnnxModel, second: OnnxModel) -> tuple[OnnxModel, OnnxModel]:
    """Return both as they are, unless they have the same random nodes, and all of those can be replaced."""
    ours, theirs = ([node for node in all_nodes(item.proto) if traits_of(node).is_random] for item in (first, second))
    are_paired = sorted(map(_identity, ours)) == sorted(map(_identity, theirs))
    if not ours or not are_paired or standard_opset(first.proto) < 11:
        return first, second
    if not all(is_op(node, *_REPLACEABLE) for node in ours):
        return first, second
    return _replaced(first), _replaced(second)


def _identity(node: NodeProto) -> str:
    return f"{node.op_type} {label(node)}"


def _replaced(loaded: OnnxModel) -> OnnxModel:
    result = loaded.copy()
    editor = ModelEditor(result)
    for scope, node in editor.root.walk():
        if is_op(node, *_REPLACEABLE):
            _replace(scope, node)
    editor.commit()
    return result


def _replace(scope: Scope, node: NodeProto) -> None:
    random = np.random.default_rng(zlib.crc32(_identity(node).encode()))
    if "Normal" in node.op_type:
        noise = random.normal(attribute(node, "mean", 0), abs(attribute(node, "scale", 1)), _PERIOD)
    else:
        noise = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _PERIOD)
    build = scope.builder(label(node))
    if node.input:
        shape, count = build.op("Shape", node.input[0]), build.op("Size", node.input[0])
    else:
        sizes = attribute(node, "shape")
        shape, count = build.integers(sizes), build.number(np.prod(sizes), TensorProto.INT64)
    places = build.op("Mod", build.count_to(count), build.number(_PERIOD, TensorProto.INT64))
    drawn = build.op("Reshape", build.op("Gather", build.constant(noise.astype(np.float32)), places), shape)
    build.cast(drawn, attribute(node, "dtype") or scope.dtype(node.output[0]) or TensorProto.FLOAT)
    scope.replace(node, build.finish(node.output[0]))
