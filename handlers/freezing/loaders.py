"""Calls to tf2onnx's loaders, whose freezing step is patched to be ours."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
import tf2onnx.convert
from tf2onnx import tf_loader, tflite_utils
from tf2onnx.tflite.Model import Model

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.compatibility import internal
from tf2onnx_ctpad_handlers.freezing import side_effects, variables, weight_placeholders
from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues, freeze_graph


def spellings_of(tensor: str, public: str | None = None) -> list[str]:
    return [public or tensor, tensor, tensor.removeprefix("serving_default_")]  # TFLite adds that prefix.


def match_input(name: str, spellings: dict[str, list[str]]) -> str:
    """Return the input tensor that `name` means. `spellings` lists each input's names, with its ONNX name first."""
    for position in range(max(map(len, spellings.values()), default=0)):
        for tensor, names in spellings.items():
            if name.removesuffix(":0") in [item.removesuffix(":0") for item in names[position : position + 1]]:
                return tensor
    raise CtpadError(f"the model has no input {name!r}. It has: {', '.join(names[0] for names in spellings.values())}")


@dataclass(frozen=True)
class FrozenGraph:
    name: str
    graph_def: Any  # Large weights are placeholders in it. It is None for the formats that tf2onnx parses by itself.
    inputs: list[str] | None
    outputs: list[str] | None
    renames: dict[str, str] = field(default_factory=dict)  # Maps tensor names to the names that users know.
    arguments: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, str] = field(default_factory=dict)  # Maps each Keras layer's name to its class.
    values: FrozenValues = field(default_factory=FrozenValues)

    @property
    def io_tensors(self) -> list[str]:
        """The tensors of its inputs, outputs and state."""
        state = [tensor for item in self.values.state_io for tensor in (item.input, item.output)]
        return [*(self.inputs or ()), *(self.outputs or ()), *state]

    def input_named(self, name: str) -> str:
        return match_input(
            name, {tensor: spellings_of(tensor, self.renames.get(tensor)) for tensor in self.inputs or ()}
        )

    def whole_graph_def(self) -> Any:
        return self.graph_def and weight_placeholders.with_weights(self.graph_def, self.values.weights)


def freeze_function(
    name: str, owner: Any, function: Any, names: tuple[list[str], list[str]] | None, state_as_io: bool
) -> FrozenGraph:
    """Freeze a concrete function. `names` are for its inputs and outputs, and default to those of stock tf2onnx."""
    given = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    inputs = [tensor.name for tensor in given if tensor.dtype != tf.resource]
    outputs = [tensor.name for tensor in function.outputs if tensor.dtype != tf.resource]
    if names is None:
        renames = internal(tf2onnx.convert, "tensor_names_from_structed")(function, inputs, outputs)
    else:
        outputs = outputs[: len(names[1])]
        renames = dict(zip([*inputs, *outputs], [*names[0], *names[1]], strict=True))
    with state.our_call(state.Conversion(state_as_io=state_as_io)) as conversion, tf.device("/cpu:0"):
        graph_def, tables = internal(tf_loader, "from_trackable")(owner, function, inputs, outputs, False)
    return FrozenGraph(
        name, graph_def, inputs, outputs, renames, {"initialized_tables": tables}, values=conversion.frozen
    )


def freeze_saved_model(
    path: str, inputs: list[str] | None, outputs: list[str] | None, state_as_io: bool, **choice: Any
) -> tuple[FrozenGraph, Any, Any]:
    """Return the frozen graph, the loaded function, and the object that keeps its variables alive."""
    extras = dict.fromkeys(("return_concrete_func", "return_initialized_tables", "return_tensors_to_rename"), True)
    loader = internal(tf_loader, "from_saved_model", *extras, *choice)
    with state.our_call(state.Conversion(state_as_io=state_as_io)) as conversion:
        loaded = loader(path, inputs and list(inputs), outputs, **choice, **extras)
    graph_def, inputs, outputs, function, owner, tables, renames = loaded
    names = UniqueNames(set(renames.values()))
    taken = {renames.get(tensor) for tensor in inputs or ()}
    for tensor in outputs or ():  # A signature may have one key on both sides, and an ONNX graph may not.
        if tensor in renames and renames[tensor] in taken:
            renames[tensor] = names.fresh(f"{renames[tensor]}_output")
    frozen = FrozenGraph(
        path, graph_def, inputs, outputs, renames, {"initialized_tables": tables}, values=conversion.frozen
    )
    return frozen, function, owner


def freeze_session(name: str, session: Any, inputs: list[str], outputs: list[str]) -> tuple[FrozenGraph, Any]:
    """Return the frozen graph, and a GraphDef in which nothing but the variables and file writes has been changed."""
    carriers = variables.assigned_in_graph(session.graph_def, outputs)
    plain = internal(tf_loader, "freeze_session")(session, input_names=list(inputs), output_names=list(outputs))
    side_effects.remove_file_writes(plain)
    graph_def, weights = freeze_graph(plain, inputs, outputs)
    return FrozenGraph(name, graph_def, inputs, outputs, values=FrozenValues(weights, state=carriers)), plain


def tflite_tensor_names(path: str) -> tuple[list[str], set[str]]:
    """Return the names of the inputs of a TFLite model's main graph, and those of all its other tensors."""
    main = Model.GetRootAsModel(Path(path).read_bytes(), 0).Subgraphs(0)
    names = [main.Tensors(index).Name().decode() for index in range(main.TensorsLength())]
    inputs = [names[main.Inputs(index)] for index in range(main.InputsLength())]
    return inputs, set(names) - set(inputs)


def tflite_custom_ops(content: bytes) -> list[str]:
    model = Model.GetRootAsModel(content, 0)
    codes = (model.OperatorCodes(index).CustomCode() for index in range(model.OperatorCodesLength()))
    return [code.decode() for code in codes if code]


def tflite_links(path: str) -> list[tuple[str, list[str], list[str]]]:
    """Return the type, inputs and outputs of each operator in a TFLite model's main graph."""
    graphs, codes, *_ = internal(tflite_utils, "read_tflite_model")(path)
    main = graphs[-1]

    def name(index: int) -> str:
        return str(main.Tensors(index).Name().decode())

    return [
        (
            codes[op.OpcodeIndex()],
            [name(index) for index in op.InputsAsNumpy() if index >= 0],
            list(map(name, op.OutputsAsNumpy())),
        )
        for op in map(main.Operators, range(main.OperatorsLength()))
        if op.InputsLength() and op.OutputsLength()
    ]
