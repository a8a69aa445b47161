"""Fusing a Pad of zeros into the forward convolution behind it."""

from __future__ import annotations

from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, require, rule
from tf2onnx_ctpad.ir.values import Node, Value


@rule(P.Conv(P.Transpose(P.Pad("x").named("pad")).named("transpose").optional()))
def fuse_pad(op: Ops, node: Node, x: Value, pad: Node, transpose: Node | None) -> str:
    """Conv(Transpose(Pad(x, 1)), pads=0)  ->  Conv(Transpose(x), pads=1)"""
    require(node.attribute("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"), "it has SAME padding")
    filling = pad.input(2).constant if pad.input(2) else pad.attribute("value", 0)
    require(pad.attribute("mode", b"constant") == b"constant" and filling == 0, "the Pad adds no zeros")
    widths = require(pad.integers("pads", 1), "the Pad's widths are computed")
    require(min(widths) >= 0 and not pad.input(3), "the Pad crops, or lists its axes")
    rank = len(widths) // 2
    perm = transpose.attribute("perm", range(rank)[::-1]) if transpose else range(rank)
    begins, ends = ([widths[side + axis] for axis in perm] for side in (0, rank))
    require(not any(begins[:2] + ends[:2]), "the Pad extends the batch or the channels")
    added = begins[2:] + ends[2:]
    pads = [sum(pair) for pair in zip(added, node.attribute("pads", [0] * len(added)), strict=True)]
    return op.like(node.proto, [op.transpose(x, perm), *node.inputs[1:]], pads=pads, auto_pad=None)
