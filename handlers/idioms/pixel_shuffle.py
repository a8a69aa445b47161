"""Pixel shuffle that is written by hand, with the channels last or first.

Reshape(Transpose(Reshape(x, [n, h, w, r, r, c]), [0, 1, 3, 2, 4, 5]), [n, h * r, w * r, c])  ->  DepthToSpace(x)
"""

from __future__ import annotations

from dataclasses import dataclass

from onnx import TensorProto

from tf2onnx_ctpad.ir.nodes import channels_first, channels_last
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.op import Op

# Each spelling names the axes before and after the Transpose, with `i` and `j` for the row and the column in a block.
_SPELLINGS = [
    ("nhwijc", "nhiwjc", "DCR"),
    ("nhwcij", "nhiwjc", "CRD"),
    ("nijchw", "nchiwj", "DCR"),
    ("ncijhw", "nchiwj", "CRD"),
]


@dataclass(frozen=True)
class _Shuffle:
    block: int
    mode: str
    has_channels_last: bool

    def shape(self, batch: Size, height: Size, width: Size, channels: Size) -> list[Size]:
        return [batch, height, width, channels] if self.has_channels_last else [batch, channels, height, width]


def _pattern(context: Context, reshape: Node) -> None:
    transpose = context.producer(reshape.input[0], "Transpose")
    if transpose is None or len(context.shape(transpose.input[0])) != 6 or len(context.shape(reshape.output[0])) != 4:
        return None
    perm = transpose.get_attr_value("perm") or context.sizes.integers(transpose.input[1])
    perm = [axis % 6 for axis in perm or ()]
    spellings = [(axes, mode) for axes, after, mode in _SPELLINGS if list(map(axes.index, after)) == perm]
    miss = NearMiss("its Transpose does not put each block beside its row and its column")
    for axes, mode in spellings:  # Two spellings have the same Transpose, and only the sizes tell them apart.
        try:
            return _replace(context, reshape, transpose.input[0], axes, mode)
        except NearMiss as reason:
            miss = reason
    raise miss


def _replace(context: Context, reshape: Node, blocks: str, axes: str, mode: str) -> None:
    n, h, w, c, i, j = (context.shape(blocks)[axes.index(name)] for name in "nhwcij")
    if not i.value or i != j:
        raise NearMiss(f"its blocks are {i} by {j}, and DepthToSpace takes only square ones of a fixed size")
    if context.graph.get_dtype(reshape.output[0]) not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise NearMiss("DepthToSpace stays on the GPU only for floats")
    if mode == "CRD" and context.graph.opset < 11:
        raise NearMiss("this order of the channels needs opset 11 or later")
    found = _Shuffle(i.value, mode, axes.startswith("nhw"))
    earlier = context.before_reshaping(blocks)
    source = next((name for name in earlier if context.sizes.shape(name) == found.shape(n, h, w, c * i * j)), None)
    if source is None or context.shape(reshape.output[0]) != found.shape(n, h * i, w * j, c):
        raise NearMiss("its Reshapes are not proved to split only the channels, and to join each block to its pixel")
    context.replace(reshape, [source], found)


def _emit(op: Op, found: _Shuffle) -> None:
    value = op.build.transpose(op.inputs[0], channels_first(4)) if found.has_channels_last else op.inputs[0]
    value = op.main("DepthToSpace", value, blocksize=found.block, mode="CRD" if found.mode == "CRD" else None)
    op.finish(op.build.transpose(value, channels_last(4)) if found.has_channels_last else value)


def _shape(op: Operation, found: _Shuffle) -> Sizes:
    n, c, h, w = (op.shape()[axis] for axis in (channels_first(4) if found.has_channels_last else range(4)))
    return found.shape(n, h * found.block, w * found.block, c // found.block**2)


IDIOM = Idiom("pixel shuffle", ["Reshape"], _pattern, _emit, _shape)
