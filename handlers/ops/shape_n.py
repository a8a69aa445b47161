"""ShapeN, which the gradient of a convolution uses to size its result. tf2onnx has no handler for it."""

from __future__ import annotations

from tf2onnx_ctpad_handlers.ops.op import Op


def shape_n(op: Op) -> None:
    op.finish(*(op.build.cast(op.build.op("Shape", measured), op.result_dtype) for measured in op.inputs))
