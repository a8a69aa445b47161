"""The order of the gates in cuDNN's recurrent op.

Keras packs them for the library that its TensorFlow was built with, and the op does not record which that was. Only
the nodes that pack them show it, so they are put in cuDNN's order before those are folded.
"""

from __future__ import annotations

from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, node_of

OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
GATES = {"lstm": 4, "gru": 3}
# For each mode: the order in which builds for ROCm or Apple's GPUs take Keras's gates, and the way from it to cuDNN's.
_OTHER_ORDERS = {b"lstm": ([0, 1, 3, 2], [0, 1, 3, 2]), b"gru": ([0, 1, 2], [1, 0, 2])}


def use_cudnns_order(graph_def: GraphDef) -> None:
    nodes = graph_defs.by_name(graph_def)
    for node in graph_def.node:
        if node.op in OPS and (mode := node.attr["rnn_mode"].s or b"lstm") in _OTHER_ORDERS:
            found, order = _OTHER_ORDERS[mode]
            packing = nodes[node_of(node.input[3])]
            parts = graph_defs.data_inputs(packing)[:-1]
            is_from_keras = packing.op == "ConcatV2" and len(parts) == 4 * len(order)
            if is_from_keras and [_gate_of(nodes, name) for name in parts[: len(order)]] == found:
                packing.input[: len(parts)] = [
                    parts[start + gate] for start in range(0, len(parts), len(order)) for gate in order
                ]


def _gate_of(nodes: dict[str, NodeDef], tensor: str) -> int | None:
    """Return `k` for Reshape(Transpose(Split(kernel)[k]))."""
    for op in ("Reshape", "Transpose"):
        if nodes[node_of(tensor)].op != op:
            return None
        tensor = nodes[node_of(tensor)].input[0]
    return int(tensor.partition(":")[2] or 0) if nodes[node_of(tensor)].op == "Split" else None
