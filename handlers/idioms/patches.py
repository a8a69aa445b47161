"""Square patches that tile an image, as a vision transformer takes them. Other patches become a convolution.

ExtractImagePatches(x, sizes=4, strides=4)  ->  SpaceToDepth(x, 4)
"""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.shapes.expressions import ZERO
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.op import Op


def _pattern(context: Context, node: Node) -> None:
    sizes, strides, rates = (list(node.get_attr_value(name)) for name in ("ksizes", "strides", "rates"))
    block = sizes[1]
    if sizes != strides or sizes[2] != block or set(rates) != {1}:
        return
    if context.graph.get_dtype(node.input[0]) not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise NearMiss("SpaceToDepth stays on the GPU only for floats")
    is_tiled = all(size % block == ZERO for size in context.shape(node.input[0])[1:3])
    if not is_tiled and (node.get_attr_value("padding") != b"VALID" or context.graph.opset < 10):
        raise NearMiss(f"its image's sizes are not proved to be multiples of {block}")
    context.replace(node, node.input, (block, is_tiled))


def _emit(op: Op, found: tuple[int, bool]) -> None:
    block, is_tiled = found
    build, image = op.build, op.to_onnx_layout(op.inputs[0], 4)
    if not is_tiled:  # VALID leaves out the rows and columns that fill no patch.
        sizes, blocks = build.slice(build.op("Shape", op.inputs[0]), [1], [3], [0]), build.integers([block])
        ends = build.op("Mul", build.op("Div", sizes, blocks), blocks)
        image = build.op("Slice", image, build.integers([0, 0]), ends, build.integers([2, 3]))
    op.finish(op.to_own_layout(op.main("SpaceToDepth", image, blocksize=block), 4))


def _shape(op: Operation, found: tuple[int, bool]) -> Sizes:
    batch, height, width, channels = op.shape()
    block = found[0]
    return [batch, height // block, width // block, channels * block**2]


IDIOM = Idiom("tiling patches", ["ExtractImagePatches"], _pattern, _emit, _shape)
