"""Rewriting TensorFlow variables as plain values.

A read gets the value that the last assignment before it left, so a single call computes what TensorFlow's first call
does. Stock tf2onnx drops the assignments instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, become, data_inputs, node_of

_ARITHMETIC = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_SCATTERS = {
    "ResourceScatterNdUpdate": "TensorScatterUpdate",
    "ResourceScatterNdAdd": "TensorScatterAdd",
    "ResourceStridedSliceAssign": "TensorStridedSliceUpdate",
}
_WRITERS = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign", "RngReadAndSkip")
_PLAIN_ACCESSES = {"ReadVariableOp", "AssignVariableOp", "RngReadAndSkip", "ResourceGather", *_ARITHMETIC, *_SCATTERS}


@dataclass(frozen=True)
class AssignedVariable:
    variable: Any  # A tf.Variable.
    first: str  # The node that holds its value when the call begins.
    last: str  # The tensor that holds its value when the call ends.

    @property
    def name(self) -> str:
        return str(self.variable.name).removesuffix(":0")


def to_values(graph_def: GraphDef, variables: dict[str, Any]) -> tuple[list[str], list[AssignedVariable]]:
    """Rewrite the accesses of `variables`, which are keyed by their handles' nodes.

    Return the nodes that must now be given a value, and the variables that are assigned. A variable that a loop or a
    branch reads is left as it is.
    """
    accesses, aliases = _accesses(graph_def, variables)
    rewritten = []
    assigned = []
    for handle, variable in variables.items():
        if other := [node for node in accesses[handle] if not _is_plain(node)]:
            _refuse_if_written(graph_def, variable, accesses[handle], other[0], {handle, *aliases[handle]})
            continue
        value = handle
        is_written = any(node.op.startswith(_WRITERS) for node in accesses[handle])
        for node in accesses[handle]:
            value = _rewrite(graph_def, node, value, variable.dtype.as_datatype_enum)
        for node in aliases[handle].values():
            become(node, "NoOp")
        rewritten.append(handle)
        if is_written:
            assigned.append(AssignedVariable(variable, handle, value))
    return rewritten, assigned


def written(graph_def: GraphDef, handles: set[str]) -> set[str]:
    """Return those of `handles` whose variables the graph may assign, also inside the functions that it calls."""
    accesses, aliases = _accesses(graph_def, handles)
    return {
        handle
        for handle in handles
        if any(_writes(graph_def, node, {handle, *aliases[handle]}) for node in accesses[handle])
    }


def _is_plain(node: NodeDef) -> bool:
    return node.op in _PLAIN_ACCESSES and not (node.op == "ResourceGather" and node.attr["batch_dims"].i)


def _accesses(
    graph_def: GraphDef, handles: Iterable[str]
) -> tuple[dict[str, list[NodeDef]], dict[str, dict[str, NodeDef]]]:
    """Return, for each handle, the nodes that use it in topological order, and the Identity nodes that pass it on."""
    owners = {handle: handle for handle in handles}
    accesses = defaultdict(list)
    aliases: dict[str, dict[str, NodeDef]] = defaultdict(dict)
    for node in graph_defs.in_topological_order(graph_def):
        for handle in {owners[name] for name in map(node_of, data_inputs(node)) if name in owners}:
            if node.op == "Identity":
                owners[node.name] = handle
                aliases[handle][node.name] = node
            else:
                accesses[handle].append(node)
    return accesses, aliases


def _rewrite(graph_def: GraphDef, node: NodeDef, value: str, dtype: int) -> str:
    """ReadVariableOp(handle) becomes Identity(value), and likewise for other accesses. Return the value afterwards."""
    operands = data_inputs(node)[1:]
    if node.op in ("ReadVariableOp", "RngReadAndSkip"):
        # StopGradient keeps `random_seeds` from taking two states of a random generator for the same value.
        become(node, "Identity" if node.op == "ReadVariableOp" else "StopGradient", [value], T=dtype)
        return value
    if node.op == "ResourceGather":
        axis = graph_def.node.add(name=f"{node.name}/axis")
        graph_defs.become_constant(axis, np.zeros((), np.int32))
        types = {"Tparams": dtype, "Tindices": node.attr["Tindices"].type, "Taxis": tf.int32.as_datatype_enum}
        become(node, "GatherV2", [value, *operands, axis.name], **types)
        return value
    result = graph_def.node.add(name=f"{node.name}/result")
    if node.op == "AssignVariableOp":
        become(result, "Identity", operands, T=dtype)
    elif node.op in _ARITHMETIC:
        become(result, _ARITHMETIC[node.op], [value, *operands], T=dtype)
    else:
        become(result, _SCATTERS[node.op], [value, *operands])
        for key in node.attr:
            if key in ("T", "Tindices", "Index") or key.endswith("_mask"):
                result.attr[key].CopyFrom(node.attr[key])
    become(node, "NoOp")  # Control edges still refer to it.
    return str(result.name)


def _refuse_if_written(
    graph_def: GraphDef, variable: Any, accesses: list[NodeDef], obstacle: NodeDef, handles: set[str]
) -> None:
    if any(_writes(graph_def, node, handles) for node in accesses):
        raise CtpadError(
            f"the variable {variable.name.removesuffix(':0')!r} is assigned, and the {obstacle.op} {obstacle.name!r} "
            "uses it in a way that cannot be converted. Read and assign it whole, outside loops and branches"
        )


def _writes(graph_def: GraphDef, node: NodeDef, handles: set[str]) -> bool:
    inputs = list(map(node_of, data_inputs(node)))
    if handles.isdisjoint(inputs):
        return False
    if called := graph_defs.called_functions(node):
        for function in graph_def.library.function:
            if function.signature.name in called:
                arguments = zip(reversed(function.signature.input_arg), reversed(inputs), strict=False)
                inner = {argument.name for argument, given in arguments if given in handles}
                inner |= {item.name for item in function.node_def if item.op == "Identity" and item.input[0] in inner}
                if any(_writes(graph_def, item, inner) for item in function.node_def):
                    return True
    return bool(node.op.startswith(_WRITERS))


def carrying_state(graph_def: GraphDef, assigned: list[AssignedVariable], outputs: list[str]) -> list[AssignedVariable]:
    """Return the variables through which one call changes the outputs of a later one."""
    nodes = graph_defs.by_name(graph_def)
    carriers: list[AssignedVariable] = []
    while True:
        results = [*outputs, *(item.last for item in carriers)]
        by_value = graph_defs.upstream(nodes, results, _inputs_that_matter)
        by_shape = graph_defs.upstream(nodes, results)
        found = [
            item
            for item in assigned
            if item.first in by_value or (item.first in by_shape and not item.variable.shape.is_fully_defined())
        ]
        if len(found) == len(carriers):
            return found
        carriers = found


def _inputs_that_matter(node: NodeDef) -> list[str]:
    if node.op.startswith("FusedBatchNorm") and ("is_training" not in node.attr or node.attr["is_training"].b):
        return data_inputs(node)[:3]  # In training it updates the moving statistics, but normalises without them.
    return [] if node.op == "Shape" else data_inputs(node)


def assigned_in_graph(graph_def: GraphDef, outputs: list[str]) -> list[str]:
    """Return the names of the TensorFlow 1 variables that computing `outputs` both assigns and reads."""
    nodes = graph_defs.by_name(graph_def)
    run = graph_defs.upstream(nodes, outputs, lambda node: node.input)
    written = {node_of(nodes[name].input[0]) for name in run if nodes[name].op.startswith(_WRITERS)}
    return sorted(written & graph_defs.upstream(nodes, outputs, _inputs_that_matter))
