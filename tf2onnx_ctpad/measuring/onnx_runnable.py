"""An ONNX model as something that `check` can run and look inside."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, helper

from tf2onnx_ctpad.common.options import CUDA_GRAPH
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import Array, is_op
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.graph.shapes import infer, shape_of
from tf2onnx_ctpad.graph.size_multiples import size_multiples
from tf2onnx_ctpad.graph.state import state_of
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.measuring import inner_values
from tf2onnx_ctpad.measuring.onnx_outputs import output_traits
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, Runnable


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


def quantized_types(loaded: OnnxFile) -> set[int]:
    nodes = ModelEditor(loaded.model).root.walk()
    return {scope.dtype(node.output[0]) for scope, node in nodes if is_op(node, "QuantizeLinear")}


def onnx_runnable(loaded: OnnxFile, settings: sessions.SessionSettings) -> Runnable:
    """Open the model. Its state is fed back from call to call, and is not among its inputs and outputs."""
    scope = ModelEditor(loaded.model).root
    state = state_of(loaded.model)
    every_output = [value.name for value in loaded.model.graph.output]
    outputs = [name for name in every_output if name not in state.values()]
    traits = {name: output_traits(scope, name) for name in outputs}
    if settings.provider == "cpu" and any(item.float16_layers for item in traits.values()):
        settings = replace(settings, rounds_float16=True)
    model = BoundModel(loaded, settings, binds=sessions.wants_graphs(loaded, settings))
    if model.graph_problem:
        raise CtpadError(f"it cannot run with {CUDA_GRAPH}=1: {model.graph_problem}")

    def run_calls(feeds: Sequence[Feed]) -> list[list[Array]]:
        model.reset()
        return [list(model.run(feed).values()) for feed in feeds]

    return Runnable(
        f"onnxruntime {availability.version()} ({settings.provider})",
        [item for item in inputs_of(loaded.model) if item.name not in state],
        outputs,
        run_calls,
        traits,
        is_stateful=bool(state),
        trace=lambda feed: inner_values.trace(loaded, settings, feed),
        placement=lambda feed: sessions.real_placement(loaded, settings, feed),
        inner_sizes=lambda feed: _inner_sizes(loaded.model, feed),
        size_multiple=functools.cache(lambda: _size_multiple(scope)),
    )


def _size_multiple(scope: Scope) -> int:
    found = size_multiples(scope)
    return math.lcm(*found.to_run.values()) if found else 1


def _inner_sizes(model: ModelProto, feed: Feed) -> list[int]:
    inferred = infer(model, model.graph, pinned={name: value.shape for name, value in feed.items()})
    shapes = (shape_of(value.type) or () for value in (*inferred.value_info, *inferred.output))
    return [math.prod(size or 0 for size in shape) for shape in shapes]
