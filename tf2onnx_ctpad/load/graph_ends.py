"""Finding the inputs and outputs of a TF1 graph, which does not record them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, with_port

_FEEDERS = re.compile(r"IteratorGetNext(Sync)?$|QueueDequeue")  # These hand out the training data.
_TRAINING = re.compile(
    r"(?i)(^|/)(gradients|gradient_tape|save|train|init|adam|momentum|rmsprop|beta\d_power)(_\d+)?(/|$)"
)
_NEVER_OUTPUTS = re.compile(r"Const|NoOp|Assert|Placeholder|Assign|Variable|Var(Handle|Is)|Apply|Summary|Switch|Shape")
_MOST_OUTPUTS = 10


def _is_fed(node: NodeDef) -> bool:
    return node.op.startswith("Placeholder") or bool(_FEEDERS.match(node.op))


def inputs_for(nodes: dict[str, NodeDef], outputs: Sequence[str]) -> list[str]:
    """Return the tensors that must or may be fed to compute `outputs`, in the graph's order."""
    needed = graph_defs.upstream(nodes, outputs, lambda node: () if _is_fed(node) else node.input)
    read = {
        with_port(name) for item in needed if not _is_fed(nodes[item]) for name in graph_defs.data_inputs(nodes[item])
    }
    order = {name: index for index, name in enumerate(nodes)}
    fed = [name for name in {*read, *outputs} if _is_fed(nodes[graph_defs.node_of(name)])]
    return sorted(fed, key=lambda name: (order[graph_defs.node_of(name)], name))


def likely_outputs(graph: Any) -> list[str]:
    """Return the tensors that look like the graph's predictions."""
    nodes = graph_defs.by_name(graph.as_graph_def())
    own = [node for node in nodes.values() if not _TRAINING.search(node.name)]
    read = {graph_defs.node_of(name) for node in own for name in node.input}
    unread = [node.name for node in own if node.name not in read and not _NEVER_OUTPUTS.search(node.op)]
    names = [name for name in unread if not name.endswith(("/read", "/ReadVariableOp", "/switch_t", "/switch_f"))]
    # A loss or a threshold often reads the prediction, which its author then gave a name of its own.
    names += [
        node.name for node in own if node.op in ("Sigmoid", "Softmax", "Tanh", "Identity") and "/" not in node.name
    ]
    tensors = [tensor for name in dict.fromkeys(names) for tensor in graph.get_operation_by_name(name).outputs[:1]]
    numeric = [
        tensor for tensor in tensors if tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
    ]
    fed = [tensor for tensor in numeric if inputs_for(nodes, [tensor.name]) and not _is_fed(nodes[tensor.op.name])]
    arrays = [tensor for tensor in fed if tensor.shape.rank != 0]  # A scalar is a loss or a metric.
    # What needs more of the training data than another output does also needs the labels.
    needs = {tensor.name: _feeder_count(nodes, tensor.name) for tensor in arrays or fed}
    return [name for name, count in needs.items() if count == min(needs.values())][:_MOST_OUTPUTS]


def _feeder_count(nodes: dict[str, NodeDef], output: str) -> int:
    return sum(bool(_FEEDERS.match(nodes[graph_defs.node_of(name)].op)) for name in inputs_for(nodes, [output]))


def cut_off_training_data(graph_def: GraphDef, inputs: Sequence[str]) -> dict[str, str]:
    """Make each of `inputs` that comes from a tf.data iterator or a queue a placeholder. Return any new tensors."""
    nodes = graph_defs.by_name(graph_def)
    names = UniqueNames(set(nodes))
    replacements = {}
    for tensor in inputs:
        node, port = nodes[graph_defs.node_of(tensor)], int(tensor.rpartition(":")[2])
        if _FEEDERS.match(node.op):
            types = node.attr["output_types" if "output_types" in node.attr else "component_types"].list.type
            shapes = node.attr["output_shapes" if "output_shapes" in node.attr else "_output_shapes"].list.shape
            placeholder = graph_def.node.add(name=names.fresh(f"{node.name}_fed"))
            graph_defs.become_placeholder(placeholder, types[port], tf.TensorShape(shapes[port] if shapes else None))
            replacements[tensor] = f"{placeholder.name}:0"
        elif node.op == "PlaceholderWithDefault" and inputs_for(nodes, [with_port(node.input[0])]):
            graph_defs.become_placeholder(node, node.attr["dtype"].type, tf.TensorShape(node.attr["shape"].shape))
    for node in graph_def.node:
        node.input[:] = [replacements.get(with_port(name), name) for name in node.input]
    return replacements
