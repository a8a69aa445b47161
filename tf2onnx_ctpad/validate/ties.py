"""Telling a flip at a tie from a fault.

An argmax, a comparison or a rounding can go either way where its input is within rounding of a tie. So a copy of the
model perturbs the inputs of such ops by that much. An element that it can bring to the reference's value is a tie.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.dependence import computed_from, upstream
from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, attribute, edited, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Feed

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_DECIDING = ("ArgMax", "ArgMin", "TopK", "Hardmax", "Floor", "Ceil", "Round", "Sign", "ThresholdedRelu")
_COMPARING = ("Greater", "Less", "GreaterOrEqual", "LessOrEqual")
_FRUITLESS_RUNS = 60  # A tie between many classes takes a few dozen runs to go each way.
_SECONDS = 30


def _decides(scope: Scope, node: NodeProto) -> bool:
    is_truncation = is_op(node, "Cast") and attribute(node, "to") not in _FLOATS
    return (is_truncation or is_op(node, *_DECIDING, *_COMPARING)) and scope.dtype(node.input[0]) in _FLOATS


def has_decisions(scope: Scope, output: str, feed: Feed) -> bool:
    varying = {id(node) for node in computed_from(scope, feed)}
    return any(id(node) in varying and _decides(scope, node) for node in upstream(scope, output))


def at_ties(
    loaded: OnnxModel,
    settings: sessions.SessionSettings,
    feed: Feed,
    output: str,
    rounding: float,
    agrees: Callable[[Array], Array],
    wrong: Array,
) -> Array:
    """Return those of the `wrong` elements for which `agrees` holds in some perturbed run."""
    session = sessions.open_session(_perturbed_model(loaded, feed, rounding), settings)
    position = [value.name for value in loaded.proto.graph.output].index(output)
    explained = np.zeros(wrong.shape, bool)
    deadline = time.monotonic() + _SECONDS
    fruitless = 0
    while fruitless < _FRUITLESS_RUNS and (explained != wrong).any() and time.monotonic() < deadline:
        result = sessions.run(session, feed)[position]
        found = wrong & ~explained & agrees(result) if result.shape == wrong.shape else np.zeros(wrong.shape, bool)
        explained |= found
        fruitless = 0 if found.any() else fruitless + 1
    return explained


def _usual_largest(build: Builder, sizes: str, is_nonzero: str) -> str:
    """Estimate the largest size from those below the mean, so that a few huge ones, such as a mask's, do not count."""

    def total(value: str) -> str:
        return build.op("ReduceSum", value, keepdims=0)

    def mean(counted: str) -> str:
        return build.op("Div", total(build.op("Mul", sizes, counted)), build.op("Max", total(counted), build.number(1)))

    is_below = build.cast(build.op("Not", build.op("Greater", sizes, mean(is_nonzero))), TensorProto.FLOAT)
    return build.op("Mul", mean(build.op("Mul", is_below, is_nonzero)), build.number(4))


def _perturbed_model(loaded: OnnxModel, feed: Feed, rounding: float) -> OnnxModel:
    copy = loaded.copy()
    editor = ModelEditor(copy)
    scope = editor.root
    nodes = list(computed_from(scope, feed))
    varying = {*feed, *(name for node in nodes for name in node.output)}
    for seed, node in enumerate(node for node in nodes if _decides(scope, node)):
        index = 0 if node.input[0] in varying else 1
        build = scope.builder(label(node))
        value = build.cast(node.input[index], TensorProto.FLOAT)
        sizes = build.op("Min", build.op("Abs", value), build.number(1e30))  # A mask may be infinite.
        noise = build.op("RandomUniformLike", value, low=-rounding, high=rounding, seed=float(seed))
        is_nonzero = build.op("Sign", sizes)  # A zero is exact.
        reach = build.op("Mul", build.op("Add", sizes, _usual_largest(build, sizes, is_nonzero)), is_nonzero)
        inputs = list(node.input)
        inputs[index] = build.cast(build.op("Add", value, build.op("Mul", noise, reach)), scope.dtype(node.input[0]))
        scope.replace(node, [*build.nodes, edited(node, inputs)])
    editor.commit()
    return copy
