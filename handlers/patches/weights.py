"""Constants of tf2onnx's graph whose values are in the conversion's `WeightStore`."""

from __future__ import annotations

from typing import Any

from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.weights import WeightStore
from tf2onnx_ctpad_handlers import Graph, Node, state


def _store() -> WeightStore | None:
    conversion = state.of_our_call()
    return conversion.weights if conversion else None


def read(original: Any, node: Node, as_list: bool = True) -> Any:
    store = _store()
    if store is None or not node.is_const() or not external.is_external(node.get_attr("value").t):
        return original(node, as_list)
    value = store.read(node.get_attr("value").t)
    return value.tolist() if as_list else value


def write(original: Any, node: Node, new_val: Array) -> None:
    store = _store()
    if store is None or not node.is_const():
        original(node, new_val)
        return
    node.set_attr("value", store.tensor(new_val, node.output[0]))
    node.graph.set_shape(node.output[0], list(new_val.shape))


def replace_weight_placeholders(graph: Graph, conversion: state.Conversion) -> None:
    """A weight's Placeholder becomes a Const, since tf2onnx's handlers and rewriters must see weights as constants."""
    for name, value in conversion.frozen.weights.items():
        node = graph.get_node_by_name(name)
        if node is not None and conversion.weights is not None and node not in graph.inputs:
            node.type = "Const"
            node.attr.clear()
            node.set_attr("value", conversion.weights.tensor(value, node.output[0]))
