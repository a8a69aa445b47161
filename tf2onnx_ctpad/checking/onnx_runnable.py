"""An ONNX model as something that `check` can run and look inside."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tf2onnx_ctpad.conv_transpose.dialect import is_layer, open_editor
from tf2onnx_ctpad.conv_transpose.strategies.subpixel import is_forward_form
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import all_nodes, is_op
from tf2onnx_ctpad.graph.shapes import shape_of
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, LayerTrace, Runnable, follow

_INTERLEAVING = ("DepthToSpace", "Unsqueeze", "Reshape", "Transpose", "Squeeze")
_STEPS = (*_INTERLEAVING, "Slice", "Gather", "Pad", "Add", "Sub", "Mul", "Div", "BatchNormalization", "Relu", "Clip")


def inputs_of(model: ModelProto) -> list[InputSpec]:
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in stored and model.ir_version < 4:
            continue
        if not value.type.tensor_type.elem_type:
            raise CtpadError(f"input {value.name!r} is not a tensor, and only tensors can be checked")
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        # Some exporters give every unknown size one name, which does not mean that they are equal.
        symbols = tuple(
            "" if dim.dim_param in ("None", "?") else dim.dim_param for dim in value.type.tensor_type.shape.dim
        )
        inputs.append(InputSpec(value.name, dtype, shape_of(value.type), value.name in stored, symbols))
    return inputs


def output_steps(loaded: OnnxFile) -> dict[str, float]:
    """Each output's resolution, below which an error means nothing: a quantized output's scale, for one."""
    scope = open_editor(loaded.model, loaded.read_external).root
    # Runtimes approximate these with an absolute error, which dwarfs the values of an empty mask.
    saturates = any(is_op(node, "Sigmoid", "Tanh") for node in all_nodes(loaded.model))
    steps = {name: 1e-6 for name in scope.outputs if saturates and scope.dtype(name) == TensorProto.FLOAT}
    for name in scope.outputs:
        node = scope.producer(name)
        while node is not None and is_op(node, *_INTERLEAVING, "Identity", "Slice"):
            node = scope.producer(node.input[0])
        if node is not None and is_op(node, "DequantizeLinear", "QuantizeLinear"):
            scale = scope.constant(node.input[1])
            steps[name] = 0.0 if scale is None else float(scale.max())
    return steps


def quantized_types(loaded: OnnxFile) -> set[int]:
    nodes = open_editor(loaded.model).root.walk()
    return {scope.dtype(node.output[0]) for scope, node in nodes if is_op(node, "QuantizeLinear")}


def onnx_runnable(loaded: OnnxFile, settings: sessions.SessionSettings) -> Runnable:
    session = sessions.open_session(loaded, settings)
    return Runnable(
        f"onnxruntime {sessions.version()} ({settings.provider})",
        inputs_of(loaded.model),
        [value.name for value in loaded.model.graph.output],
        lambda feed: sessions.run(session, feed),
        lambda feed: _trace(loaded, settings, feed),
        lambda feed: sessions.real_placement(loaded, settings, feed),
    )


def _trace(loaded: OnnxFile, settings: sessions.SessionSettings, feed: Feed) -> list[LayerTrace]:
    """Only the main graph's layers: a subgraph's values cannot be made outputs."""
    probe = loaded.copy()
    graph = probe.model.graph
    next_steps = defaultdict(list)
    for node in graph.node:
        for name in node.input if is_op(node, *_STEPS, "QuantizeLinear", "DequantizeLinear") else ():
            next_steps[name].append(node.output[0])

    scope = open_editor(probe.model).root
    layers = [
        (node, follow(node.output[0], next_steps, 12))
        for node in scope.nodes
        if is_layer(node) or is_forward_form(scope, node)
    ]
    wanted = list(dict.fromkeys(name for node, chain in layers for name in (node.input[0], *chain) if name not in feed))
    if not wanted:
        return []
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    results = sessions.run(sessions.open_session(probe, settings), feed)
    values = feed | dict(zip(wanted, results, strict=True))
    return [
        LayerTrace((scope.name_of(node),), values[node.input[0]], tuple(values[name] for name in chain))
        for node, chain in layers
    ]
