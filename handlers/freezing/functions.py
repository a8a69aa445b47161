"""Freezing a concrete function, in the place of tf2onnx's `tf_loader.from_function`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import convert_to_constants
from tf2onnx import tf_loader

from tf2onnx_ctpad.common.constants import STATE_PREFIX
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad_handlers.compatibility import internal
from tf2onnx_ctpad_handlers.freezing import (
    cudnn,
    graph_defs,
    grappler,
    random_seeds,
    settled_branches,
    side_effects,
    variables,
    weight_placeholders,
)
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, node_of
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights

TF1_REMEDY = (
    "Export a SavedModel to carry them, or run `tf2onnx-ctpad convert --no-state-as-io` to freeze them on purpose"
)
PLUGIN_REMEDY = (
    "The plugin cannot carry state. `tf2onnx-ctpad convert` and tf2onnx_ctpad.convert make it inputs and outputs, or "
    "with --no-state-as-io freeze it on purpose"
)


@dataclass(frozen=True)
class StateIO:
    """A variable that is exposed as an extra input and output of the model."""

    name: str  # The ONNX input's name.
    input: str  # `input` and `output` are TensorFlow tensor names.
    output: str
    first_value: Array


@dataclass(frozen=True)
class FrozenValues:
    """The weights that freezing took out of a graph, and the variables that it found to be assigned."""

    weights: Weights = field(default_factory=dict)  # Values of weight placeholders, and initial values of `state_io`.
    assigned: list[Any] = field(default_factory=list)  # The tf.Variables that running the source changes.
    state: list[str] = field(default_factory=list)  # Names of the variables that affect a later call's outputs.
    state_io: list[StateIO] = field(default_factory=list)
    writes_files: bool = False  # The source has ops that do, and the frozen graph has none.


def refuse_to_freeze_state(names: list[str], remedy: str) -> None:
    if names:
        raise CtpadError(
            f"the model assigns these variables, and its outputs depend on them: {', '.join(names)}. Frozen at their "
            f"present values, it would be wrong from its second call on. {remedy}"
        )


def can_freeze(function: Any) -> bool:
    """Return False for TensorFlow 1 variables, which can be read only in the session that stock tf2onnx sets up."""
    has_old_variables = any(op.type in ("Variable", "VariableV2") for op in function.graph.get_operations())
    return bool(tf.executing_eagerly()) and not has_old_variables


def freeze(
    function: Any, inputs: list[str], outputs: list[str], state_as_io: bool = False
) -> tuple[GraphDef, FrozenValues]:
    weights: Weights = {}
    graph_def = function.graph.as_graph_def()
    writes_files = side_effects.remove_file_writes(graph_def)
    set_aside = weight_placeholders.set_constants_aside(graph_def)
    kept = [tensor.name for tensor in (*function.inputs, *function.outputs)]
    graph_def = grappler.inlined(graph_def, kept)

    by_handle = {id(variable.handle): variable for variable in function.graph.variables}
    captured_variables = {}
    values = {}
    for outer, inner in function.graph.captures:
        if id(outer) in by_handle:
            captured_variables[node_of(inner.name)] = by_handle[id(outer)]
        elif outer.dtype != tf.resource:
            values[node_of(inner.name)] = outer
    graph_def = settled_branches.take_settled_branches(graph_def, captured_variables, kept)
    weight_placeholders.take_back(graph_def, set_aside, weights)
    cudnn.use_cudnns_order(graph_def)
    rewritten, assigned = variables.to_values(graph_def, captured_variables)
    values |= {name: captured_variables.pop(name).read_value() for name in rewritten}
    nodes = graph_defs.by_name(graph_def)
    for name, value in values.items():
        # No copy is needed, because a later assignment gets a buffer of its own.
        weight_placeholders.hold(nodes[name], np.asarray(value), weights)
    random_seeds.replace_seeded_ops(graph_def, [item.first for item in assigned], outputs)
    state = variables.carrying_state(graph_def, assigned, outputs)
    state_io = _expose_state(graph_def, state, weights) if state_as_io else []

    if captured_variables:
        graph_def = _freeze_into_functions(graph_def, captured_variables)
    io_tensors = [*inputs, *outputs, *(tensor for item in state_io for tensor in (item.input, item.output))]
    frozen = FrozenValues(
        weights, [item.variable for item in assigned], [item.name for item in state], state_io, writes_files
    )
    return grappler.simplified(graph_def, weights, io_tensors), frozen


def _expose_state(graph_def: GraphDef, state: list[variables.AssignedVariable], weights: Weights) -> list[StateIO]:
    nodes = graph_defs.by_name(graph_def)
    names = UniqueNames(set())
    exposed = []
    for item in state:
        value = np.asarray(item.variable.numpy())
        dtype = item.variable.dtype.as_datatype_enum
        shape = [None] * value.ndim if item.variable.shape.rank is None else item.variable.shape
        graph_defs.become_placeholder(nodes[item.first], dtype, shape)
        weights[item.first] = value
        last = graph_def.node.add(name=f"{item.first}/next")
        graph_defs.become(last, "Identity", [item.last], T=dtype)
        exposed.append(StateIO(names.fresh(STATE_PREFIX + item.name), f"{item.first}:0", f"{last.name}:0", value))
    return exposed


def _freeze_into_functions(graph_def: GraphDef, by_node: dict[str, Any]) -> GraphDef:
    """Freeze the variables that a loop or a branch reads, which also changes its function's signature."""
    data = convert_to_constants._ConverterData(graph_def)
    for name, variable in by_node.items():
        dtype = variable.dtype.as_datatype_enum
        data.tensor_data[name] = convert_to_constants._TensorData(np.asarray(variable.numpy()), dtype, None)
    frozen, _ = convert_to_constants._replace_variables_by_constants(data)
    return internal(tf_loader, "fix_freezing_errors_part2")(frozen)


def freeze_graph(graph_def: GraphDef, inputs: list[str], outputs: list[str]) -> tuple[GraphDef, Weights]:
    """Simplify a copy of a graph whose variables are already constants, and return it with its large weights."""
    weights: Weights = {}
    graph_def = graph_defs.pruned(graph_def, [*inputs, *outputs])
    side_effects.remove_file_writes(graph_def)
    set_aside = weight_placeholders.set_constants_aside(graph_def)
    graph_def = grappler.inlined(graph_def, [*inputs, *outputs])
    weight_placeholders.take_back(graph_def, set_aside, weights)
    cudnn.use_cudnns_order(graph_def)
    return grappler.simplified(graph_def, weights, [*inputs, *outputs]), weights
