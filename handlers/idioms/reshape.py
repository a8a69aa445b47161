"""A Reshape whose target is computed from its input's own sizes needs none of that arithmetic."""

from __future__ import annotations

import numpy as np
from tf2onnx import utils

from tf2onnx_ctpad.symbolic.expressions import Linear
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion


def fix_reshape_targets(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    nodes = [node for node in graph.get_nodes() if node.type == "Reshape" and not node.need_skip()]
    targets = [(node, _constant_target(graph, node, sizes)) for node in nodes if len(node.input) == 2]
    changed = False
    for node, target in targets:  # only now, since TensorFlow's meaning of a 0 is not ONNX's
        if target is not None and "Reshape" not in conversion.ops_of_the_user:
            constant = graph.make_const(utils.make_name(node.name), np.array(target, np.int64))
            graph.replace_input(node, node.input[1], constant.output[0], 1)
            node.attr.clear()
            node.skip_conversion = True
            changed = True
    return changed


def _constant_target(graph: Graph, node: Node, sizes: SymbolicSizes) -> list[int] | None:
    """In ONNX's spelling: 0 keeps the input's size on that axis, and -1 takes what is left."""
    wanted = None if node.inputs[1].is_const() else sizes.evaluate(node.input[1])
    if wanted is None or wanted.ndim != 1 or graph.opset < 9:
        return None
    rank = graph.get_rank(node.input[0]) or 0
    target = []
    for axis, size in enumerate(wanted):
        if size.value == 0:
            return None
        if size.value is not None:
            target.append(size.value)
        else:
            target.append(0 if axis < rank and size == sizes.dimension(node.input[0], axis) else -1)
    # Beside an empty batch, a -1 of ours could stand for any size.
    is_ambiguous = -1 in target and 0 in target and Linear(-1) not in list(wanted)
    return target if target.count(-1) <= 1 and not is_ambiguous else None
