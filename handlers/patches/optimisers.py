"""The few of tf2onnx's optimisers that still run."""

from __future__ import annotations

from typing import Any

from tf2onnx import optimizer

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.compatibility import internal
from tf2onnx_ctpad_handlers.matching.graphs import graphs_in

# Each costs a deep copy of the graph, so it runs only where the graph has this op.
_WANTED_FOR = {
    "const_dequantize_optimizer": "DequantizeLinear",
    "q_dq_optimizer": "DequantizeLinear",
    "einsum_optimizer": "Einsum",
}


def run_the_safe_ones(original: Any, graph: Graph, catch_errors: bool = True, optimizers: Any = None) -> Graph:
    if optimizers is None:  # A caller's own choice stands.
        present = {node.type for body in graphs_in(graph) for node in body.get_nodes()}
        known = internal(optimizer, "_get_optimizers")()
        optimizers = {name: known[name] for name, op_type in _WANTED_FOR.items() if op_type in present}
    return original(graph, catch_errors, optimizers)
