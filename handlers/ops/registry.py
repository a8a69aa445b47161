"""Every op handler of ours, and which handler a conversion has chosen."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from tf2onnx import constants, handler

from tf2onnx_ctpad_handlers.compatibility import moved
from tf2onnx_ctpad_handlers.ops.conv_transpose import ConvTranspose
from tf2onnx_ctpad_handlers.ops.shape_n import ShapeN
from tf2onnx_ctpad_handlers.patterns.layer_plan import SPATIAL_RANKS

# Each class has tf2onnx's `version_1`, in which the number is our plugin's and not ONNX's opset.
HANDLERS: list[tuple[type, list[str]]] = [
    (ConvTranspose, list(SPATIAL_RANKS)),
    (ShapeN, ["ShapeN"]),
]


def ops_of_the_user(ops_mapping: Mapping[str, Any]) -> set[str]:
    """The ops that we handle, but for which this conversion brings a handler of its own."""
    stock = handler.tf_op.get_opsets()[constants.ONNX_DOMAIN]
    brought = set()
    for owner, op_types in HANDLERS:
        for op_type in op_types:
            chosen = inspect.unwrap(ops_mapping[op_type][0]) if op_type in ops_mapping else None
            if chosen is None or any(chosen == handlers[op_type][0] for handlers in stock if op_type in handlers):
                raise moved(f"it does not choose our handler for {op_type}")
            if getattr(chosen, "__self__", None) is not owner:
                brought.add(op_type)
    return brought
