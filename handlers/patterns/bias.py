"""The BiasAdd behind a layer, where tf2onnx would add it along the wrong axis."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tf2onnx import utils

from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.patterns.layer_plan import SPATIAL_RANKS
from tf2onnx_ctpad_handlers.state import Conversion


@contextmanager
def hidden_from_fusion(nodes: list[Node]) -> Iterator[None]:
    """Stock's fusion forgets the BiasAdd's layout and renames the layer, so the plan takes the bias itself."""
    ours = [
        node for node in nodes if node.type == "BiasAdd" and any(n and n.type in SPATIAL_RANKS for n in node.inputs)
    ]
    for node in ours:
        node.type = "HiddenBiasAdd"  # stock matches on the type, and needs the graph's own list of nodes
    try:
        yield
    finally:
        for node in ours:
            node.type = "BiasAdd"


def broadcast_computed_biases(graph: Graph, conversion: Conversion) -> bool:
    """Stock adds a channels-first bias along the last axis unless it is a constant, as it is not inside a loop."""
    changed = False
    for node in list(graph.get_nodes()):
        if node.type != "BiasAdd" or not node.data_format.startswith("NC") or node.inputs[1].is_const():
            continue
        if (rank := graph.get_rank(node.input[0])) is not None:
            shape = graph.make_const(utils.make_name(node.name), np.array([-1] + [1] * (rank - 2), np.int64))
            graph.replace_input(
                node, node.input[1], graph.make_node("Reshape", [node.input[1], shape.output[0]]).output[0], 1
            )
            node.type = "Add"
            node.attr.clear()
            changed = True
    return changed
