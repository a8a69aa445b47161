"""Running our patterns just before tf2onnx converts the nodes, and surfacing the failures that it would swallow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tf2onnx import tfonnx

from tf2onnx_ctpad.errors import CtpadError, LayerError, summary
from tf2onnx_ctpad_handlers import Graph, Node, state
from tf2onnx_ctpad_handlers.editing import graphs_in
from tf2onnx_ctpad_handlers.idioms.registry import PATTERNS, TFLITE_PATTERNS, Pattern
from tf2onnx_ctpad_handlers.ops.registry import chosen_handlers
from tf2onnx_ctpad_handlers.patches.patch import argument


def map_nodes(original: Any, g: Graph, ops_mapping: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    conversion = state.current()
    if argument("is_tflite", original, g, ops_mapping, *args, **kwargs):
        _run_patterns(TFLITE_PATTERNS, g)
    else:
        ops_mapping, conversion.ops_of_the_user = chosen_handlers(ops_mapping, g.opset)
        conversion.has_matched_idioms = True
        if _run_patterns(PATTERNS, g):
            g.delete_unused_nodes(g.outputs)  # dead shape arithmetic could still fail to convert
            tfonnx.topological_sort(g, True)  # deleting loses the order that the handlers count on
    if conversion.is_strict:
        ops_mapping = {op: (_naming_failures(function), options) for op, (function, options) in ops_mapping.items()}
    mapped, unmapped, errors = original(g, ops_mapping, *args, **kwargs)
    # tf2onnx's Python API drops these errors, and returns a model with the node half converted.
    for error in errors:
        if conversion.is_strict or isinstance(error, LayerError):
            raise error
    return mapped, unmapped, errors


def _run_patterns(patterns: list[Pattern], root: Graph) -> bool:
    """On subgraphs now as well: by their turn, the nodes that they read from `root` are no longer TensorFlow's."""
    changes = [pattern(graph, state.current()) for pattern in patterns for graph in list(graphs_in(root))]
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
