"""Matching our idioms just before tf2onnx converts the nodes, and raising the failures that it would swallow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tf2onnx import tfonnx

from tf2onnx_ctpad.errors import CtpadError, LayerError, summary
from tf2onnx_ctpad.targets import TARGETS, split_targets
from tf2onnx_ctpad_handlers import Graph, Node, state
from tf2onnx_ctpad_handlers.idioms.registry import IDIOMS
from tf2onnx_ctpad_handlers.lowering.tflite_fourier import lower_complex_numbers
from tf2onnx_ctpad_handlers.matching.context import Context
from tf2onnx_ctpad_handlers.matching.graphs import graphs_in
from tf2onnx_ctpad_handlers.ops.registry import chosen_handlers
from tf2onnx_ctpad_handlers.patches import tflite_ops
from tf2onnx_ctpad_handlers.patches.patch import argument


def map_nodes(original: Any, g: Graph, ops_mapping: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    conversion = state.current()
    if not conversion.is_our_call:
        conversion.target, _ = split_targets([name for name in TARGETS if _root_of(g).is_target(name)])
    if argument("is_tflite", original, g, ops_mapping, *args, **kwargs):
        for graph in list(graphs_in(g)):
            tflite_ops.respell(graph, conversion)
    else:
        ops_mapping, conversion.ops_of_the_user = chosen_handlers(ops_mapping, g.opset)
        conversion.has_matched_idioms = True
        keeps_complex = not conversion.tflite_path or not conversion.ops_of_the_user.isdisjoint(
            ("RFFT2D", "ComplexAbs")
        )
        if not keeps_complex and lower_complex_numbers(g):
            _drop_unused_nodes(g)
        if _match_idioms(g, conversion):
            _drop_unused_nodes(g)
    if conversion.is_strict:
        ops_mapping = {op: (_naming_failures(function), options) for op, (function, options) in ops_mapping.items()}
    mapped, unmapped, errors = original(g, ops_mapping, *args, **kwargs)
    # tf2onnx's Python API drops these errors, and returns a model with the node half converted.
    for error in errors:
        if conversion.is_strict or isinstance(error, LayerError):
            raise error
    return mapped, unmapped, errors


def _root_of(graph: Graph) -> Graph:
    return _root_of(graph.parent_graph) if graph.parent_graph else graph


def _drop_unused_nodes(graph: Graph) -> None:
    graph.delete_unused_nodes(graph.outputs)  # They could still fail to convert.
    tfonnx.topological_sort(graph, True)  # Deleting loses the order that the handlers count on.


def _match_idioms(root: Graph, conversion: state.Conversion) -> bool:
    """Match the subgraphs now too. By their turn, the nodes that they read from `root` are no longer TensorFlow's."""
    contexts = [Context(graph, conversion) for graph in graphs_in(root)]
    changes = [context.match(idiom) for idiom in IDIOMS for context in contexts]
    return any(changes)


def _naming_failures(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def convert_node(ctx: Graph, node: Node, **kwargs: Any) -> Any:
        name, op_type = node.name, node.type
        try:
            return function(ctx, node, **kwargs)
        except CtpadError:
            raise
        except Exception as error:
            raise LayerError(name, f"tf2onnx cannot convert this {op_type}: {summary(error)}") from error

    return convert_node
