"""Merging a Pad of zeros into the forward convolution behind it.

Conv(Pad(x, 1), pads=0)  ->  Conv(x, pads=1)
"""

from __future__ import annotations

from onnx import NodeProto

from tf2onnx_ctpad.graph.nodes import attribute, edited, is_op, optional_input
from tf2onnx_ctpad.graph.operands import integers
from tf2onnx_ctpad.graph.scope import Scope
from tf2onnx_ctpad.passes.job import Job


def fold_pads_into_convolutions(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if is_op(node, "Conv") and attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"):
            pad = scope.producer(node.input[0])
            added = _spatial_zeros(scope, pad) if pad is not None and scope.sole_consumer(node.input[0]) else None
            if pad is not None and added:
                pads = map(sum, zip(added, attribute(node, "pads", [0] * len(added)), strict=True))
                scope.replace(node, [edited(node, [pad.input[0], *node.input[1:]], pads=list(pads), auto_pad=None)])


def _spatial_zeros(scope: Scope, pad: NodeProto) -> list[int] | None:
    """Return the spatial pads of a node that adds zeros there, and does nothing else."""
    if not is_op(pad, "Pad") or attribute(pad, "mode", b"constant") != b"constant" or optional_input(pad, 3):
        return None
    filling = scope.constant(pad.input[2]) if optional_input(pad, 2) else attribute(pad, "value", 0)
    pads = integers(scope, pad, "pads", 1)
    if filling is None or filling != 0 or not pads or min(pads) < 0:
        return None
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return None if any(begins[:2] + ends[:2]) else begins[2:] + ends[2:]
