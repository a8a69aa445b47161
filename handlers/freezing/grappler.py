"""The two things that TensorFlow's graph optimiser does for us."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, node_of
from tf2onnx_ctpad_handlers.freezing.stand_ins import Weights, fold_constants

# Each of these would keep a call from being inlined, or have a loop or a branch lowered to Switch and Merge.
_OBSTACLES = ("_XlaMustCompile", "_XlaCompile", "_noinline", "api_implements", "_lower_using_switch_merge")


def inlined(graph_def: GraphDef, kept: Iterable[str]) -> GraphDef:
    """Without calls, also of jit-compiled functions. Nothing is computed."""
    for owner in (*graph_defs.all_nodes(graph_def), *graph_def.library.function):
        for name in _OBSTACLES:
            owner.attr.pop(name, None)
    return _run(graph_def, kept, ["function"]) if graph_def.library.function else graph_def


def simplified(graph_def: GraphDef, weights: Weights, ends: list[str]) -> GraphDef:
    """With constants folded, as stock has it. `ends` are the model's inputs and outputs."""
    # Grappler would move constants through these, which renames them and goes wrong where a constant broadcasts.
    in_place = [node.name for node in graph_def.node if node.op in ("BiasAdd", "Conv2D", "Conv3D")]
    graph_def = _run(graph_def, [*ends, *in_place], ["constfold", "function", "dependency"])
    fold_constants(graph_def, weights, set(map(node_of, ends)))
    graph_def = graph_defs.pruned(graph_def, ends)
    for name in weights.keys() - {node.name for node in graph_def.node}:
        del weights[name]
    return graph_def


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
    return tf_optimizer.OptimizeGraph(config, meta)
