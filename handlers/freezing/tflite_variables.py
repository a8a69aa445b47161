"""Rewriting a TFLite model's variables as plain tensors. tf2onnx cannot even read a model that has variables."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tf2onnx import tflite_utils, utils

from tf2onnx_ctpad.common.constants import STATE_PREFIX, STATE_SUFFIX
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues, StateIO

_OPS = schema.BuiltinOperator
_VARIABLE_OPS = (_OPS.VAR_HANDLE, _OPS.READ_VARIABLE, _OPS.ASSIGN_VARIABLE, _OPS.CALL_ONCE)


def _code(entry: Any) -> int:
    return int(max(entry.builtinCode, entry.deprecatedBuiltinCode))


def has_variables(content: bytes) -> bool:
    model = schema.Model.GetRootAsModel(content, 0)
    return any(model.OperatorCodes(i).BuiltinCode() == _OPS.VAR_HANDLE for i in range(model.OperatorCodesLength()))


@dataclass
class _Variable:
    name: str
    first: int | None = None  # The tensor that the first read gets, if that comes before any assignment.
    latest: int | None = None


def without_variables(content: bytes, state_as_io: bool) -> tuple[bytes, FrozenValues]:
    model = schema.ModelT.InitFromPackedBuf(content)
    main = model.subgraphs[0]
    first_values = _take_first_values(model)
    variables = _rewire(model)
    names = UniqueNames(set())
    state = []
    exposed = []
    for variable in variables:
        if variable.first is None:
            continue
        tensor = main.tensors[variable.first]
        dtype = utils.map_onnx_to_numpy_type(tflite_utils.map_tflite_dtype_to_onnx(tensor.type))
        stored = first_values.get(variable.name)
        value = np.zeros(tensor.shape, dtype) if stored is None else stored.view(dtype).reshape(tensor.shape)
        is_state = variable.latest is not None and variable.latest != variable.first
        state += [variable.name] if is_state else []
        if is_state and state_as_io:
            name = names.fresh(STATE_PREFIX + variable.name)
            tensor.name = name.encode()
            result = _add_tensor(main, variable.first, name + STATE_SUFFIX)
            main.operators.append(_copying(model, variable.latest, result))
            main.inputs, main.outputs = [*main.inputs, variable.first], [*main.outputs, result]
            exposed.append(StateIO(name, name, name + STATE_SUFFIX, value))
        else:
            tensor.buffer = _add_buffer(model, value)
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()), FrozenValues(state=state, state_io=exposed)


def _take_first_values(model: Any) -> dict[str, Array]:
    """Return the initial values, as bytes, that the subgraphs of CALL_ONCE assign, and remove those final subgraphs."""
    codes = list(map(_code, model.operatorCodes))
    calls = [op for op in model.subgraphs[0].operators if codes[op.opcodeIndex] == _OPS.CALL_ONCE]
    setups = {op.builtinOptions.initSubgraphIndex for op in calls}
    values = {}
    for index, graph in enumerate(model.subgraphs[1:], 1):
        handles = {}
        for op in graph.operators or ():
            code = codes[op.opcodeIndex]
            stored = model.buffers[graph.tensors[op.inputs[1]].buffer].data if code == _OPS.ASSIGN_VARIABLE else None
            if index in setups and code == _OPS.VAR_HANDLE:
                handles[op.outputs[0]] = op.builtinOptions.sharedName.decode()
            elif index in setups and stored is not None:
                values[handles[op.inputs[0]]] = np.asarray(stored, np.uint8)
            elif index in setups or code in _VARIABLE_OPS:
                raise CtpadError(
                    f"the subgraph {graph.name.decode()!r} computes with variables, which cannot be converted. "
                    "They must begin from constants, and be read and assigned outside loops and branches"
                )
        if index in setups:
            graph.operators, graph.tensors = [], []
    while len(model.subgraphs) - 1 in setups:
        model.subgraphs.pop()
    return values


def _rewire(model: Any) -> list[_Variable]:
    """READ_VARIABLE(handle) becomes a copy of the variable's latest value, and the other variable ops are dropped."""
    main = model.subgraphs[0]
    by_name: dict[str, _Variable] = {}
    by_handle = {}
    kept = []
    for op in main.operators:
        code = _code(model.operatorCodes[op.opcodeIndex])
        if code == _OPS.VAR_HANDLE:
            name = op.builtinOptions.sharedName.decode()
            by_handle[op.outputs[0]] = by_name.setdefault(name, _Variable(name))
            main.tensors[op.outputs[0]].type = schema.TensorType.FLOAT32  # tf2onnx needs its type, even unused.
        elif code == _OPS.ASSIGN_VARIABLE:
            by_handle[op.inputs[0]].latest = op.inputs[1]
        elif code == _OPS.READ_VARIABLE:
            variable = by_handle[op.inputs[0]]
            if variable.latest is None:
                variable.first = variable.latest = _add_tensor(main, op.outputs[0], f"{variable.name}/first")
            kept.append(_copying(model, variable.latest, op.outputs[0]))
        elif code != _OPS.CALL_ONCE:
            kept.append(op)
    main.operators = kept
    return list(by_name.values())


def _add_tensor(graph: Any, like: int, name: str) -> int:
    tensor = copy.copy(graph.tensors[like])
    tensor.name, tensor.buffer = name.encode(), 0
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def _add_buffer(model: Any, value: Array) -> int:
    model.buffers.append(schema.BufferT())
    model.buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
    return len(model.buffers) - 1


def _copying(model: Any, source: int | None, target: int) -> Any:
    """Return an op that copies `source` to `target`. It is a Reshape, since TFLite has no Identity."""
    main = model.subgraphs[0]
    if _OPS.RESHAPE not in map(_code, model.operatorCodes):
        model.operatorCodes.append(schema.OperatorCodeT())
        model.operatorCodes[-1].builtinCode = model.operatorCodes[-1].deprecatedBuiltinCode = _OPS.RESHAPE
    sizes = np.array([] if main.tensors[target].shape is None else main.tensors[target].shape, np.int32)
    shape = schema.TensorT()
    shape.name = main.tensors[target].name + b"/shape"
    shape.type = schema.TensorType.INT32
    shape.shape = [len(sizes)]
    shape.buffer = _add_buffer(model, sizes)
    main.tensors.append(shape)
    op = schema.OperatorT()
    op.opcodeIndex = list(map(_code, model.operatorCodes)).index(_OPS.RESHAPE)
    op.inputs, op.outputs = [source, len(main.tensors) - 1], [target]
    return op
