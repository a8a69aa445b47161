"""Shape arithmetic whose result is proved becomes a constant. TFLite models bring much of it, unfolded."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto
from tf2onnx import utils

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import bypass, constant
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

_ON_FLOATS: dict[str, Callable[..., Array]] = {"Cast": lambda value: value, "RealDiv": np.divide, "Mul": np.multiply}
_MOST_ELEMENTS = 16


def fold_proved_sizes(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    nodes = [node for node in graph.get_nodes() if len(node.output) == 1 and node.input and not node.need_skip()]
    proved = [(node, sizes.integers(node.output[0])) for node in nodes if not node.is_graph_input()]
    changed = False
    for node, values in proved:
        symbolic = sizes.evaluate(node.output[0])
        if values and symbolic is not None and node.type != "Identity":
            dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
            _replace(graph, node, np.array(values, dtype).reshape(symbolic.shape))
            changed = True
    if changed:
        _fold_ratios(graph, conversion)
    return changed


def _fold_ratios(graph: Graph, conversion: Conversion) -> None:
    """A resize divides one size by another, as floats."""
    pending = [node for node in graph.get_nodes() if node.type in _ON_FLOATS.keys() - conversion.ops_of_the_user]
    pending = [node for node in pending if graph.get_dtype(node.output[0]) == TensorProto.FLOAT]
    while ready := [node for node in pending if all(_is_small_constant(graph, name) for name in node.input)]:
        for node in ready:
            operands = [constant(graph, name) for name in node.input]
            with np.errstate(all="ignore"):
                _replace(graph, node, np.asarray(_ON_FLOATS[node.type](*operands), np.float32))
            pending.remove(node)


def _is_small_constant(graph: Graph, tensor: str) -> bool:
    shape, node = graph.get_shape(tensor), graph.get_node_by_output(tensor)
    return node is not None and node.is_const() and shape is not None and math.prod(shape) <= _MOST_ELEMENTS


def _replace(graph: Graph, node: Node, value: Array) -> None:
    holder = graph.make_const(utils.make_name(node.name), value)
    graph.replace_all_inputs(node.output[0], holder.output[0])
    bypass(graph, node, holder.output[0])
