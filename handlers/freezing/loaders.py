"""Calling tf2onnx's loaders, whose freezing step is patched to be ours."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
import tf2onnx.convert
from tf2onnx import tf_loader, tflite_utils

from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.compatibility import internal
from tf2onnx_ctpad_handlers.freezing import stand_ins, variables
from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues, freeze_graph


@dataclass(frozen=True)
class FrozenGraph:
    name: str
    graph_def: Any  # with stand-ins for its large weights; None for the formats that tf2onnx parses by itself
    inputs: list[str] | None
    outputs: list[str] | None
    renames: dict[str, str] = field(default_factory=dict)  # from tensor names to the names that users know
    arguments: dict[str, Any] = field(default_factory=dict)
    values: FrozenValues = field(default_factory=FrozenValues)

    def whole_graph_def(self) -> Any:
        return self.graph_def and stand_ins.with_weights(self.graph_def, self.values.weights)


def freeze_function(name: str, owner: Any, function: Any, names: tuple[list[str], list[str]] | None) -> FrozenGraph:
    """`function` is concrete. `names` are for its inputs and outputs, which otherwise get those that stock gives."""
    given = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    inputs = [tensor.name for tensor in given if tensor.dtype != tf.resource]
    outputs = [tensor.name for tensor in function.outputs if tensor.dtype != tf.resource]
    if names is None:
        renames = internal(tf2onnx.convert, "tensor_names_from_structed")(function, inputs, outputs)
    else:
        outputs = outputs[: len(names[1])]
        renames = dict(zip([*inputs, *outputs], [*names[0], *names[1]], strict=True))
    with state.our_call(state.Conversion()) as conversion, tf.device("/cpu:0"):
        graph_def, tables = internal(tf_loader, "from_trackable")(owner, function, inputs, outputs, False)
    return FrozenGraph(name, graph_def, inputs, outputs, renames, {"initialized_tables": tables}, conversion.frozen)


def freeze_saved_model(
    path: str, inputs: list[str] | None, outputs: list[str] | None, **choice: Any
) -> tuple[FrozenGraph, Any, Any]:
    """Also return the loaded function, and the object that keeps its variables alive."""
    extras = dict.fromkeys(("return_concrete_func", "return_initialized_tables", "return_tensors_to_rename"), True)
    loader = internal(tf_loader, "from_saved_model", *extras, *choice)
    with state.our_call(state.Conversion()) as conversion:
        loaded = loader(path, inputs and list(inputs), outputs, **choice, **extras)
    graph_def, inputs, outputs, function, owner, tables, renames = loaded
    frozen = FrozenGraph(path, graph_def, inputs, outputs, renames, {"initialized_tables": tables}, conversion.frozen)
    return frozen, function, owner


def freeze_session(name: str, session: Any, inputs: list[str], outputs: list[str]) -> tuple[FrozenGraph, Any]:
    """Also return the graph with nothing changed but its variables."""
    carriers = variables.assigned_in_graph(session.graph_def, outputs)
    plain = internal(tf_loader, "freeze_session")(session, input_names=list(inputs), output_names=list(outputs))
    graph_def, weights = freeze_graph(plain, inputs, outputs)
    return FrozenGraph(name, graph_def, inputs, outputs, values=FrozenValues(weights, state=carriers)), plain


def tflite_links(path: str) -> list[tuple[str, list[str], str]]:
    """Each operator of a TFLite model's main graph, as its type, its inputs and its first output."""
    graphs, codes, *_ = internal(tflite_utils, "read_tflite_model")(path)
    main = graphs[-1]

    def name(index: int) -> str:
        return str(main.Tensors(index).Name().decode())

    return [
        (codes[op.OpcodeIndex()], [name(index) for index in op.InputsAsNumpy() if index >= 0], name(op.Outputs(0)))
        for op in map(main.Operators, range(main.OperatorsLength()))
        if op.InputsLength() and op.OutputsLength()
    ]
