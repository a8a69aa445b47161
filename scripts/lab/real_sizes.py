"""Holding the symbolic engine's answers against the tensors of a real run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, ValueInfoProto

from lab.cases.layer_space import Array
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.nodes import copied
from tf2onnx_ctpad.shapes.engine import MOST_VALUES, SymbolicSizes
from tf2onnx_ctpad.shapes.expressions import Size, Unknown, axis_size, element

FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "truncdiv": lambda left, right: math.trunc(left / right),
    "max": max,
    "min": min,
    "broadcast": lambda left, right: right if left == 1 else left,
}


def evaluate(size: Size, symbols: Mapping[Size, int]) -> int:
    def value_of(unknown: Unknown) -> int:
        if unknown.function:
            return FUNCTIONS[unknown.function](*(evaluate(operand, symbols) for operand in unknown.operands))
        return symbols[Size(0, (((unknown,), 1),))]

    return size.constant + sum(count * math.prod(map(value_of, factors)) for factors, count in size.terms)


def mistakes(sizes: SymbolicSizes, tensors: Mapping[str, Array]) -> Iterator[str]:
    """Yield each shape and value that the engine claims, and that the run contradicts."""
    symbols: dict[Size, int] = {}
    for name, tensor in tensors.items():
        symbols |= {axis_size(name, axis): length for axis, length in enumerate(tensor.shape)}
        if tensor.dtype.kind == "i" and tensor.size <= MOST_VALUES:
            symbols |= {element(name, index): int(number) for index, number in enumerate(tensor.ravel())}
    for name, tensor in tensors.items():
        shape, values = sizes.shape(name), sizes.values(name)
        for claimed, real in ((shape, tensor.shape), (None if values is None else values.ravel(), tensor.ravel())):
            if claimed is None:
                continue
            numbers = [evaluate(size, symbols) for size in claimed]
            has_wrong_sign = any(size.is_never_negative and n < 0 for size, n in zip(claimed, numbers, strict=True))
            if numbers != list(real) or has_wrong_sign:
                yield f"{name}: {list(map(str, claimed))} is {numbers}, but the run gives {list(real)}"


def mistakes_in_onnx(model: ModelProto, feed: Mapping[str, Array]) -> list[str]:
    exposed = copied(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(ValueInfoProto(name=name) for node in model.graph.node for name in node.output if name)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options, providers=["CPUExecutionProvider"])
    results = zip((value.name for value in exposed.graph.output), session.run(None, feed), strict=True)
    tensors = {name: value for name, value in (*feed.items(), *results) if isinstance(value, np.ndarray)}
    return list(mistakes(graph_of(model).sizes, tensors))


def mistakes_in_tensorflow(function: Any, x: Array) -> list[str]:
    """`function` is a concrete function of one input, without variables."""
    import tensorflow as tf

    from tf2onnx_ctpad_handlers.lowering.tensor_sizes import TensorSizes

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(function.graph.as_graph_def(), name="")
    kinds = (tf.float32, tf.int32, tf.int64, tf.bool, tf.complex64)
    names = [tensor.name for op in graph.get_operations() for tensor in op.outputs if tensor.dtype in kinds]
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It loses some tensors that are asked for.
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        results = session.run(names, {function.inputs[0].name: x})
    return list(mistakes(TensorSizes(graph), dict(zip(names, map(np.asarray, results), strict=True))))
