"""The dilation that a SpaceToBatchND and a BatchToSpaceND give to the convolution between them."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context


@dataclass(frozen=True)
class Dilation:
    rates: list[int]
    pads: Windows  # This is what SpaceToBatchND adds, less what BatchToSpaceND takes off again.


def dilation_between(context: Context, to_batch: Node, to_space: Node) -> Dilation | None:
    """Return the dilation. Both ops pad by an amount that depends on the input's size, and those must cancel."""
    block, padding, block_again, crops = map(context.sizes.values, (*to_batch.input[1:], *to_space.input[1:]))
    if block is None or padding is None or block_again is None or crops is None or list(block) != list(block_again):
        return None
    rates = [item.value for item in block]
    pads = [item.value for item in (padding - crops).ravel()]
    if None in rates or None in pads:
        return None
    return Dilation(rates, tuple(map(Window, pads[::2], pads[1::2])))
