"""Merging a Pad of zeros into the forward convolution behind it.

Conv(Pad(x, 1), pads=0)             ->  Conv(x, pads=1)
Conv(Transpose(Pad(x, 1)), pads=0)  ->  Conv(Transpose(x), pads=1)
"""

from __future__ import annotations

from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import attribute, edited, is_op, label, optional_input
from tf2onnx_ctpad.ir.operands import integers
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job


def fold_pads_into_convolutions(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if is_op(node, "Conv") and attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"):
            _fold(scope, node)


def _fold(scope: Scope, convolution: NodeProto) -> None:
    pad = scope.producer(convolution.input[0])
    perm = attribute(pad, "perm") if pad is not None and is_op(pad, "Transpose") else None
    if pad is not None and perm and scope.sole_consumer(pad.output[0]):
        pad = scope.producer(pad.input[0])
    added = _spatial_zeros(scope, pad, perm) if pad is not None and scope.sole_consumer(pad.output[0]) else None
    if pad is not None and added:
        build = scope.builder(label(convolution))
        data = build.transpose(pad.input[0], perm or ())
        pads = map(sum, zip(added, attribute(convolution, "pads", [0] * len(added)), strict=True))
        padded = edited(convolution, [data, *convolution.input[1:]], pads=list(pads), auto_pad=None)
        scope.replace(convolution, [*build.nodes, padded])


def _spatial_zeros(scope: Scope, pad: NodeProto, perm: list[int] | None) -> list[int] | None:
    """Return the spatial pads of a node that adds zeros there and does nothing else, as seen through `perm`."""
    if not is_op(pad, "Pad") or attribute(pad, "mode", b"constant") != b"constant" or optional_input(pad, 3):
        return None
    filling = scope.constant(pad.input[2]) if optional_input(pad, 2) else attribute(pad, "value", 0)
    pads = integers(scope, pad, "pads", 1)
    if filling is None or filling != 0 or not pads or min(pads) < 0:
        return None
    rank = len(pads) // 2
    begins, ends = ([pads[side + axis] for axis in perm or range(rank)] for side in (0, rank))
    return None if any(begins[:2] + ends[:2]) else begins[2:] + ends[2:]
