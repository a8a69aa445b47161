"""tf.reverse as a Slice with negative steps. Stock's ReverseSequence needs its lengths copied to the GPU."""

from __future__ import annotations

from tf2onnx_ctpad_handlers.ops.op import Op


def reverse(op: Op) -> None:
    axes = op.constant(1)
    if axes is None or op.build.opset < 10:
        op.leave_to_stock()
        return
    rank = len(op.shape() or ())
    op.finish(op.build.flip(op.inputs[0], [axis % rank if rank else axis for axis in axes.ravel().tolist()]))
