"""Symmetric padding, which ONNX's Pad lacks. Stock needs a Compress for it, which TensorRT refuses.

MirrorPad(x, 2, "SYMMETRIC")  ->  Concat(x[1::-1], x, x[:-3:-1])
MirrorPad(x, 1, "SYMMETRIC")  ->  Pad(x, 1, "edge")
"""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.op import Op

Pads = list[tuple[int | None, int | None]]  # None stands for a width that is computed at run time.


def _pattern(context: Context, node: Node) -> None:
    if node.get_attr_value("mode") != b"SYMMETRIC" or (widths := context.sizes.values(node.input[1])) is None:
        return
    if context.graph.opset < 11:
        raise NearMiss("that needs opset 11 or later")
    context.replace(node, node.input, [(begin.value, end.value) for begin, end in widths])


def _emit(op: Op, pads: Pads) -> None:
    build, value = op.build, op.inputs[0]
    widths = [*(begin for begin, _ in pads), *(end for _, end in pads)]
    if set(widths) <= {0, 1} and op.dtype() in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE):
        op.finish(op.main("Pad", value, build.integers(width or 0 for width in widths), mode="edge"))
        return
    computed = build.reshape(op.cast(1, TensorProto.INT64), [-1])
    for axis, (begin, end) in enumerate(pads):
        parts = [value]
        if begin is None:
            width = build.slice(computed, [2 * axis], [2 * axis + 1], [0])
            parts.insert(
                0, build.flip(build.op("Slice", value, build.integers([0]), width, build.integers([axis])), [axis])
            )
        elif begin:
            parts.insert(0, _backwards(build, value, axis, begin - 1, build.integers([-TO_THE_END])))
        if end is None:
            width = build.slice(computed, [2 * axis + 1], [2 * axis + 2], [0])
            parts.append(_backwards(build, value, axis, -1, build.op("Sub", build.integers([-1]), width)))
        elif end:
            parts.append(_backwards(build, value, axis, -1, build.integers([-1 - end])))
        if len(parts) > 1:
            value = build.op("Concat", *parts, axis=axis)
    op.finish(value)


def _backwards(build: Builder, value: str, axis: int, start: int, end: str) -> str:
    return build.op("Slice", value, build.integers([start]), end, build.integers([axis]), build.integers([-1]))


def _shape(op: Operation, pads: Pads) -> Sizes:
    return [size + added for size, added in zip(op.shape(), op.pads(), strict=True)]


IDIOM = Idiom("symmetric padding", ["MirrorPad"], _pattern, _emit, _shape)
