"""Faults of stock tf2onnx that are not about transposed convolutions. Each is patched only while our call runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tf2onnx import constants, graph, handler, tfjs_utils

from tf2onnx_ctpad_handlers.compatibility import internal

# tf2onnx keeps its handler mapping and its converted functions in globals, so conversions must take turns.
one_at_a_time = threading.RLock()


class _NumpyWithProduct:
    product = staticmethod(np.prod)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


@contextmanager
def numpy_product() -> Iterator[None]:
    """`large_model` and `tfjs` call `numpy.product`, which NumPy 2 removed. NumPy itself is left untouched."""
    with one_at_a_time:
        before = graph.np, tfjs_utils.np
        graph.np = tfjs_utils.np = _NumpyWithProduct()
        try:
            yield
        finally:
            graph.np, tfjs_utils.np = before


@contextmanager
def constants_left_alone() -> Iterator[None]:
    """After each optimiser, tf2onnx copies every weight into a message that it never reads for a constant.

    Protobuf frees none of those copies, so a model took some twenty times its size in memory.
    """
    original, owner = internal(graph.Node, "update_proto"), threading.get_ident()

    def update_proto(node: Any, *args: Any, **kwargs: Any) -> None:
        if not node.is_const() or threading.get_ident() != owner:
            original(node, *args, **kwargs)

    graph.Node.update_proto = update_proto
    try:
        yield
    finally:
        graph.Node.update_proto = original


@contextmanager
def private_custom_ops() -> Iterator[None]:
    """tf2onnx registers one call's custom ops for good, so a later conversion would silently use them."""
    registry, domain = handler.tf_op.get_opsets(), constants.TENSORFLOW_OPSET.domain
    before = [dict(handlers) for handlers in registry.get(domain, ())]
    try:
        yield
    finally:
        if domain in registry:
            registry[domain] = before
