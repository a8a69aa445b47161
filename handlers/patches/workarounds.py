"""Small faults of stock tf2onnx that concern no particular op."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tf2onnx import constants, graph, handler, tfjs_utils

from tf2onnx_ctpad_handlers import Graph, Node

# tf2onnx keeps its handler mapping and its converted functions in globals, so conversions must take turns.
one_at_a_time = threading.RLock()


class _NumpyWithProduct:
    product = staticmethod(np.prod)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


@contextmanager
def numpy_product() -> Iterator[None]:
    """Give tf2onnx the `numpy.product` that NumPy 2 removed, for `large_model` and `tfjs`. NumPy is left untouched."""
    with one_at_a_time:
        before = graph.np, tfjs_utils.np
        graph.np = tfjs_utils.np = _NumpyWithProduct()
        try:
            yield
        finally:
            graph.np, tfjs_utils.np = before


def rewrite_nothing(original: Any, g: Graph, ops: list[Node]) -> list[Node]:
    return ops


def leave_constants_alone(original: Any, node: Node, *args: Any, **kwargs: Any) -> None:
    if not node.is_const():
        original(node, *args, **kwargs)


def keep_custom_ops_private(original: Any, *args: Any, **kwargs: Any) -> Any:
    registry = handler.tf_op.get_opsets()
    domain = constants.TENSORFLOW_OPSET.domain
    before = [dict(handlers) for handlers in registry.get(domain, ())]
    try:
        return original(*args, **kwargs)
    finally:
        if domain in registry:
            registry[domain] = before


def keep_captures(original: Any, trackable: Any, concrete_func: Any, *args: Any, **kwargs: Any) -> Any:
    """Restore the function's captures afterwards, even if freezing fails, since the caller still uses it."""
    captures = concrete_func.graph.function_captures
    tables = [(table, dict(table)) for table in (captures.by_val_internal, captures.by_val_external)]
    captured_inputs = list(concrete_func._captured_inputs)
    try:
        return original(trackable, concrete_func, *args, **kwargs)
    finally:
        concrete_func._captured_inputs = captured_inputs
        for table, content in tables:
            table.clear()
            for key, value in content.items():  # `update` would not tell the graph that its captures have changed.
                table[key] = value
