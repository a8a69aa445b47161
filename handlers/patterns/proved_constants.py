"""Shape arithmetic whose result is proved becomes a constant. TFLite models bring much of it, unfolded."""

from __future__ import annotations

import numpy as np
from tf2onnx import utils

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.editing import bypass
from tf2onnx_ctpad_handlers.patterns.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion


def fold_proved_sizes(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    nodes = [node for node in graph.get_nodes() if len(node.output) == 1 and node.input and not node.need_skip()]
    proved = [(node, sizes.integers(node.output[0])) for node in nodes if not node.is_graph_input()]
    changed = False
    for node, values in proved:
        symbolic = sizes.evaluate(node.output[0])
        if values and symbolic is not None and node.type != "Identity":
            dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
            value = graph.make_const(utils.make_name(node.name), np.array(values, dtype).reshape(symbolic.shape))
            graph.replace_all_inputs(node.output[0], value.output[0])
            bypass(graph, node, value.output[0])
            changed = True
    return changed
