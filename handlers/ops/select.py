"""tf.where. Stock multiplies by the condition where it can, which lets a NaN or Inf of the other branch through."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad_handlers.ops.op import Op

_WITH_KERNEL = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)


def where(op: Op, condition: str, if_true: str, if_false: str) -> str:
    """Add a Where in the type of `op`'s result. It has no kernel for booleans and short integers, so those are cast."""
    if op.result_dtype in (*_WITH_KERNEL, TensorProto.STRING):
        return op.build.op("Where", condition, if_true, if_false)
    return op.build.cast(op.build.op("Where", condition, *map(op.build.as_int64, (if_true, if_false))), op.result_dtype)


def select(op: Op) -> None:
    condition_shape, shape = op.shape(0), op.shape(1)
    is_legacy = op.type == "Select"
    if (
        op.build.opset < 9
        or op.dtype(1) not in _WITH_KERNEL
        or (is_legacy and (condition_shape is None or shape is None))
    ):
        op.leave_to_stock()
        return
    condition = op.inputs[0]
    if is_legacy and shape and len(condition_shape or ()) == 1:  # The condition selects along the first axis.
        condition = op.build.unsqueeze(condition, range(1, len(shape)))
    op.finish(op.main("Where", condition, *op.inputs[1:]))
