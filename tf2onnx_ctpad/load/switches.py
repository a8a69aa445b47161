"""Fixing inputs at a value, above all TF1's training switches such as `is_training` and `keep_prob`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.common.switch_names import is_training_switch
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.load.opened import OpenedSource
from tf2onnx_ctpad_handlers.freezing import graph_defs, grappler, weight_placeholders
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, data_inputs, node_of, with_port
from tf2onnx_ctpad_handlers.freezing.settled_branches import IN_CONDITIONS


def open_switches(graph_def: GraphDef, names: Mapping[str, str]) -> list[NodeDef]:
    """Return the placeholders that are named as switches, in the graph or by `names`, which is keyed by tensor."""
    return [
        node
        for node in graph_def.node
        if node.op.startswith("Placeholder")
        and not node.attr["shape"].shape.dim
        and (is_training_switch(node.name) or is_training_switch(names.get(f"{node.name}:0", "")))
    ]


def for_inference(graph_def: GraphDef, names: Mapping[str, str]) -> dict[str, bool | int]:
    """Return the value that turns training off for each switch, by its name in `names`, or else by its tensor."""
    nodes, values = graph_defs.by_name(graph_def), {}
    guards = graph_defs.upstream(nodes, [node.input[1] for node in graph_def.node if node.op == "RefSwitch"])
    unnamed = [node for node in graph_def.node if node.name in guards and _is_flag(node)]
    for node in [*open_switches(graph_def, names), *unnamed]:
        name = names.get(f"{node.name}:0", f"{node.name}:0")
        values[name] = False if _is_flag(node) else _without_dropout(nodes, node, name)
    return values


def _is_flag(node: NodeDef) -> bool:
    return bool(node.op.startswith("Placeholder") and node.attr["dtype"].type == tf.bool)


def _without_dropout(nodes: dict[str, NodeDef], switch: NodeDef, name: str) -> int:
    """Dropout divides by the share that it keeps. That shows what the switch is, where its name often misleads."""
    for node in nodes.values():
        if node.op in ("RealDiv", "Div"):
            source, value = nodes[node_of(node.input[1])], 1
            while source.op in ("Identity", "Cast", "Switch", "Sub"):
                is_complement = int(source.op == "Sub")
                source, value = nodes[node_of(source.input[is_complement])], value ^ is_complement
            if source.name == switch.name:
                return value
    return int("keep" in f"{name} {switch.name}".lower())


def fix_in_graph(
    graph_def: GraphDef, values: Mapping[str, Any], names: Mapping[str, str], kept: Collection[str]
) -> dict[str, Array]:
    """Make constants of the placeholders in `values`, and of each switch that has a default and is not `kept`.

    Return those by tensor. `names` has the tensors' names in a signature.
    """
    nodes, fixed = graph_defs.by_name(graph_def), {}
    placeholders = [node for node in graph_def.node if node.op.startswith("Placeholder")]
    for node in open_switches(graph_def, names):
        if node.input and node.name not in kept and (default := _computed(graph_def, nodes, node.input[0])) is not None:
            fixed[node.name] = default
    for name, value in values.items():
        found = [node for node in placeholders if name.removesuffix(":0") in (node.name, names.get(f"{node.name}:0"))]
        found = found or [node for node in placeholders if name.removesuffix(":0") == node.name.rpartition("/")[2]]
        if not found:
            known = ", ".join(names.get(f"{node.name}:0", node.name) for node in placeholders)
            raise CtpadError(f"--value names no input {name!r}. The model has: {known}")
        fixed |= {node.name: _as_value_of(node, name, value) for node in found}
    for name, value in fixed.items():
        graph_defs.become_constant(nodes[name], value)
    if fixed:
        _take_constant_branches(graph_def)
    return {f"{name}:0": value for name, value in fixed.items()}


def _as_value_of(node: NodeDef, name: str, value: Any) -> Array:
    dtype = tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype
    sizes = [dim.size for dim in node.attr["shape"].shape.dim]
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or (np.dtype(dtype).kind != "f" and (array.astype(dtype) != array).any()):
        raise CtpadError(f"--value {name} takes {np.dtype(dtype)}, not {value!r}")
    shape = array.shape if not sizes or array.ndim == len(sizes) else [max(size, 1) for size in sizes]
    if not tf.TensorShape(node.attr["shape"].shape if sizes else None).is_compatible_with(shape) or (
        array.size not in (1, np.prod(shape)) or (array.ndim != len(sizes) and -1 in sizes)
    ):
        raise CtpadError(f"--value cannot fix {name!r}, of the shape {sizes}, at {value!r}")
    return np.resize(array.astype(dtype), shape)


def _computed(graph_def: GraphDef, nodes: dict[str, NodeDef], tensor: str) -> Array | None:
    """Return the value of a tensor that plain ops make of constants."""
    sources = [nodes[name] for name in sorted(graph_defs.upstream(nodes, [tensor]))]
    if not all(node.op in IN_CONDITIONS - {"ReadVariableOp"} for node in sources):
        return None
    part = tf.compat.v1.GraphDef(versions=graph_def.versions, node=sources)
    for node in part.node:
        node.input[:] = data_inputs(node)
        node.attr.pop("_class", None)
    return np.asarray(weight_placeholders.compute(part, {}, [with_port(tensor)])[0])


def _take_constant_branches(graph_def: GraphDef) -> None:
    """Lead the data around each Switch on a constant. The other branch, which may update variables, goes unread."""
    nodes = graph_defs.by_name(graph_def)
    bypasses: dict[str, str] = {}
    dead: set[str] = set()  # These are nodes, and single ports of a Switch.
    conditions: dict[str, Array | None] = {}
    for node in graph_defs.in_topological_order(graph_def):
        live = [name for name in node.input if not dead & {with_port(name), node_of(name)}]
        if len(live) < len(node.input):
            results = [name for name in live if name[0] != "^" and nodes[node_of(name)].op != "NextIteration"]
            if node.op != "Merge" or not results:
                dead.add(node.name)
                continue
            if len(results) == 1:
                graph_defs.become(node, "Identity", live, T=node.attr["T"].type)
        node.input[:] = [bypasses.get(with_port(name), name) for name in node.input]
        if node.op in ("Switch", "RefSwitch"):
            if node.input[1] not in conditions:
                conditions[node.input[1]] = _computed(graph_def, nodes, node.input[1])
            if (condition := conditions[node.input[1]]) is not None:
                bypasses[f"{node.name}:{int(condition)}"] = node.input[0]
                dead.add(f"{node.name}:{1 - int(condition)}")


def with_fixed_inputs(opened: OpenedSource, values: Mapping[str, Any]) -> OpenedSource:
    """Fix inputs of a source that is frozen already. The source itself is then fed those values."""
    frozen = opened.frozen
    if frozen.graph_def is None:
        raise CtpadError("--value fixes an input of a TensorFlow or Keras model, and not of this format")
    graph_def = graph_defs.pruned(frozen.graph_def, frozen.io_tensors)
    by_tensor = {frozen.input_named(name): value for name, value in values.items()}
    fixed = fix_in_graph(graph_def, by_tensor, {}, graph_defs.by_name(graph_def))
    frozen = replace(frozen, inputs=[name for name in frozen.inputs or () if name not in fixed])
    weights = dict(frozen.values.weights)
    graph_def = grappler.simplified(graph_def, weights, frozen.io_tensors)
    fed = {frozen.renames.get(name, name): value for name, value in fixed.items()}

    def runnable() -> Any:
        whole = opened.runnable()
        inputs = [item for item in whole.inputs if item.name not in fed]
        return whole.translated(inputs, {name: name for name in whole.outputs}, lambda feed: feed | fed)

    frozen = replace(frozen, graph_def=graph_def, values=replace(frozen.values, weights=weights))
    return replace(opened, frozen=frozen, runnable=runnable, fixed=fed)
