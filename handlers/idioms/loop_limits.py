"""A loop's constant limit on its iterations gets a constant of its own.

Stock turns that constant into int64 in place, also where the loop reads it a second time as an int32 variable.
"""

from __future__ import annotations

from tf2onnx import utils

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.state import Conversion


def separate_loop_limits(graph: Graph, conversion: Conversion) -> bool:
    loops = [node for node in graph.get_nodes() if node.type in ("While", "StatelessWhile")]
    shared = [node for node in loops if node.inputs[1].is_const() and node.input.count(node.input[1]) > 1]
    for node in shared:
        own = graph.make_const(utils.make_name(node.name), node.inputs[1].get_tensor_value(as_list=False))
        graph.replace_inputs(node, [node.input[0], own.output[0], *node.input[2:]])
    return bool(shared)
