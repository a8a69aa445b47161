"""Zeros before a pooling. onnxruntime's optimiser fuses a Pad into the pooling's pads, but not into a VALID one.

AveragePool(x, pads, count_include_pad=1)  ->  AveragePool(Pad(x, pads), auto_pad="VALID")
MaxPool(Pad(x), pads)                      ->  MaxPool(Pad(Pad(x), pads, -inf), auto_pad="VALID")
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.operands import integers
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.shapes.traits import SELECTING


def _zeros_before(scope: Scope, pool: NodeProto) -> NodeProto | None:
    """Return the Pad that the optimiser could fuse into `pool`, also through a Cast."""
    node = scope.producer(pool.input[0])
    while node is not None and is_op(node, "Cast", "Identity", "Transpose"):  # It removes or moves the other two.
        node = scope.producer(node.input[0])
    if node is None or not is_op(node, "Pad") or attribute(node, "mode", b"constant") != b"constant":
        return None
    value = scope.constant(node.input[2]) if optional_input(node, 2) else attribute(node, "value", 0)
    is_open = attribute(pool, "auto_pad", b"NOTSET") == b"NOTSET" and len(pool.output) == 1
    return node if is_open and not np.any(value) else None


def _own_pads(pool: NodeProto) -> list[int]:
    return list(attribute(pool, "pads") or [0] * 2 * len(attribute(pool, "kernel_shape")))


def _is_never_negative(scope: Scope, name: str) -> bool:
    node = scope.producer(name)
    while node is not None and (is_kind(node, *SELECTING) or is_op(node, "MaxPool")):
        node = scope.producer(node.input[0])
    return is_op(node, "Relu", "Sigmoid", "Abs")


def loses_its_zeros(scope: Scope, node: NodeProto) -> bool:
    pad = _zeros_before(scope, node) if is_op(node, "MaxPool") else None
    if pad is None or (any(_own_pads(node)) and (attribute(node, "ceil_mode") or not _is_float(scope, node))):
        return False
    widths = np.array(integers(scope, pad, "pads", 1) or [0])
    fills_a_window = widths.max() + max(_own_pads(node)) >= min(attribute(node, "kernel_shape"))
    return bool(fills_a_window or not _is_never_negative(scope, pad.input[0]))


def _is_float(scope: Scope, node: NodeProto) -> bool:
    return scope.dtype(node.input[0]) in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def counts_its_overhang(scope: Scope, node: NodeProto) -> bool:
    """Fusing sets `count_include_pad`, under which old releases also count where a last window passes the end."""
    is_exposed = is_op(node, "AveragePool") and attribute(node, "ceil_mode") and not any(_own_pads(node))
    return bool(is_exposed and _zeros_before(scope, node))


def counts_asymmetric_pads(scope: Scope, node: NodeProto) -> bool:
    if not is_op(node, "AveragePool"):
        return False
    own, counts = _own_pads(node), attribute(node, "count_include_pad", 0)
    if attribute(node, "ceil_mode") or (any(own) and not counts):
        return False
    pad = _zeros_before(scope, node)
    before = integers(scope, pad, "pads", 1) if pad else []
    return before is None or any(pads[: len(pads) // 2] != pads[len(pads) // 2 :] for pads in (own, before))


def pad_apart(scope: Scope, node: NodeProto, build: Builder) -> None:
    value, pads = node.input[0], _own_pads(node)
    if any(pads):
        widths = [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]]
        filling = (-np.inf, scope.dtype(value)) if is_op(node, "MaxPool") else None
        value = build.pad(value, widths, filling=filling)
    build.like(node, [value], pads=None, auto_pad="VALID")
