"""Nodes on which TensorFlow's plain CPU kernels depart from its documentation, and from XLA. We follow XLA."""

from __future__ import annotations

from typing import Any

from tf2onnx_ctpad_handlers.freezing.graph_defs import NodeDef

_POOLS = ("MaxPool3D", "AvgPool3D")


def _quirk_of(node: NodeDef, kernel: list[Any] | None = None) -> str | None:
    """Return what the plain kernel does differently. `kernel` is a convolution's filter shape, by default 3 wide."""
    if node.op == "DepthwiseConv2dNativeBackpropInput" and max(node.attr["dilations"].list.i, default=1) > 1:
        return "ignores dilation"
    if node.op in ("Conv3D", *_POOLS) and node.attr["padding"].s == b"SAME":
        strides = node.attr["strides"].list.i
        window = node.attr["ksize"].list.i if node.op in _POOLS else [1, *(kernel or [3] * 3)[:3], 1]
        if any(stride - (size or 1) > 1 for size, stride in zip(window, strides, strict=True)):
            return "can shift a window that is shorter than its stride"
    return None


def quirks_in(graph: Any) -> dict[str, str]:
    """Return the quirk of each affected op in a tf.Graph and its functions, keyed by the op's name."""
    found: dict[str, str] = {}
    with graph.as_default():  # In eager mode, reading a definition registers it, and it may clash with its original.
        for function in graph._functions.values():
            found |= {node.name: quirk for node in function.definition.node_def if (quirk := _quirk_of(node))}
    for op in graph.get_operations():
        if op.type in ("DepthwiseConv2dNativeBackpropInput", "Conv3D", *_POOLS):
            filters = op.inputs[1].shape if op.type == "Conv3D" else None
            if quirk := _quirk_of(op.node_def, filters.as_list() if filters is not None and filters.rank else None):
                found[op.name] = quirk
    return found
