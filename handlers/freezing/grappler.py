"""Function inlining and constant folding with Grappler, TensorFlow's graph optimiser."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, node_of
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights, fold_constants

# Each of these would keep a call from being inlined, or have a loop or a branch lowered to Switch and Merge.
_OBSTACLES = ("_XlaMustCompile", "_XlaCompile", "_noinline", "api_implements", "_lower_using_switch_merge")
_MOST_FILLED_ELEMENTS = 1 << 24


def inlined(graph_def: GraphDef, kept: Iterable[str]) -> GraphDef:
    """Return the graph with its calls inlined, even those of jit-compiled functions. No constants are folded."""
    for owner in (*graph_defs.all_nodes(graph_def), *graph_def.library.function):
        for name in _OBSTACLES:
            owner.attr.pop(name, None)
    return _run(graph_def, kept, ["function"]) if graph_def.library.function else graph_def


def simplified(graph_def: GraphDef, weights: Weights, io_tensors: list[str]) -> GraphDef:
    """Return the graph with its constants folded, as stock tf2onnx does, keeping the inputs and outputs."""
    # Grappler would move constants through these, which renames them and goes wrong where a constant broadcasts.
    in_place = [node.name for node in graph_def.node if node.op in ("BiasAdd", "Conv2D", "Conv3D")]
    graph_def = _run(graph_def, [*io_tensors, *in_place], ["constfold", "function", "dependency"])
    _fill_at_run_time(graph_def)
    fold_constants(graph_def, weights, set(map(node_of, io_tensors)))
    graph_def = graph_defs.pruned(graph_def, io_tensors)
    for name in weights.keys() - {node.name for node in graph_def.node}:
        del weights[name]
    return graph_def


def _fill_at_run_time(graph_def: GraphDef) -> None:
    """Const(repeated value) becomes Fill(dims, value) if it is large, or tf2onnx would write it out in full."""
    for node in [node for node in graph_def.node if node.op == "Const"]:
        tensor = node.attr["value"].tensor
        shape = [dim.size for dim in tensor.tensor_shape.dim]
        if math.prod(shape) <= _MOST_FILLED_ELEMENTS or tensor.tensor_content:
            continue
        single = type(tensor)()
        single.CopyFrom(tensor)
        single.tensor_shape.CopyFrom(tf.TensorShape([1]).as_proto())
        if sum(len(value) for field, value in single.ListFields() if field.name.endswith("_val")) <= 1:
            operands = {
                f"{node.name}/ctpad_dims": np.array(shape, np.int32),
                f"{node.name}/ctpad_value": tf.make_ndarray(single)[0],
            }
            for name, value in operands.items():
                graph_defs.become_constant(graph_def.node.add(name=name), np.asarray(value))
            graph_defs.become(
                node, "Fill", [*operands, *node.input], T=single.dtype, index_type=tf.int32.as_datatype_enum
            )


def _run(graph_def: GraphDef, kept: Iterable[str], optimisers: list[str]) -> GraphDef:
    config = tf.compat.v1.ConfigProto()
    config.graph_options.infer_shapes = True
    options = config.graph_options.rewrite_options
    options.optimizers[:] = optimisers
    options.min_graph_nodes = -1
    options.function_optimization = options.AGGRESSIVE
    options.experimental_disable_folding_quantization_emulation = True
    meta = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta.collection_def["train_op"].node_list.value.extend(kept)
    large = {node.name for node in graph_def.node if _is_large_placeholder(node)}
    # Grappler allocates a tensor for each Placeholder, but not for this source op, which has the same attributes.
    _set_op(meta.graph_def, large, "InfeedDequeue")
    result = tf_optimizer.OptimizeGraph(config, meta)
    _set_op(result, large, "Placeholder")
    return result


def _is_large_placeholder(node: NodeDef) -> bool:
    if node.op != "Placeholder" or "shape" not in node.attr:
        return False
    return math.prod(max(dim.size, 1) for dim in node.attr["shape"].shape.dim) > _MOST_FILLED_ELEMENTS


def _set_op(graph_def: GraphDef, names: set[str], op: str) -> None:
    for node in graph_def.node:
        if node.name in names:
            node.op = op
