"""The padding of an op that slides a window: a convolution, a pooling, or the extraction of patches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Axis, Window, flat
from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad_handlers.ops.op import Op


def slide(op: Op, axes: Sequence[Axis], add_node: Callable[..., str]) -> str:
    """Call `add_node` with strides and pads that match `op`'s, and return the result with channels first."""
    padding = op.attribute("padding")
    strides = [axis.stride for axis in axes]
    if padding == "EXPLICIT":
        values = op.attribute("explicit_paddings")
        return add_node(strides=strides, pads=op.spatial(values[::2]) + op.spatial(values[1::2]))
    if padding == "VALID":
        return add_node(strides=strides)
    sizes = op.spatial(op.shape() or [None] * (len(axes) + 2))
    pads = list(map(_same_pads, axes, sizes))
    if None not in pads:
        return add_node(strides=strides, pads=flat(tuple(filter(None, pads))))
    # onnxruntime's auto_pad refuses dilation, and comes out negative for a window that is shorter than its stride.
    if all(axis.dilation == 1 and axis.span >= axis.stride for axis in axes):
        return add_node(strides=strides, auto_pad="SAME_UPPER")
    return _dense_then_strided(op, axes, pads, add_node)


def _same_pads(axis: Axis, size: int | None) -> Window | None:
    """Return the SAME pads, or None if they depend on a size that is not known."""
    if size is not None:
        total = max(axis.full(-(-size // axis.stride)) - size, 0)
        return Window(total // 2, total - total // 2)
    begins = set(geometry.same_begins(axis))
    if len(begins) > 1 or axis.span == axis.stride > 1:  # The second case rarely needs pads, which is faster.
        return None
    return Window(begin := begins.pop(), axis.span - 1 - begin)  # End padding that no window reaches is harmless.


def _dense_then_strided(op: Op, axes: Sequence[Axis], pads: list[Window | None], add_node: Callable[..., str]) -> str:
    """On the axes without `pads`, compute every position, and then pick those that TensorFlow would."""
    build = op.build
    if build.opset < 9:
        op.refuse("pads by an amount that depends on its input's size, which needs opset 9 or later")
    dense = [window or Window((axis.span - 1) // 2, axis.span // 2) for axis, window in zip(axes, pads, strict=True)]
    strides = [axis.stride if window else 1 for axis, window in zip(axes, pads, strict=True)]
    value = add_node(strides=strides, pads=flat(tuple(dense)))
    for index, axis in enumerate(axes):
        if pads[index] is None:
            starts = [dense[index].begin - begin for begin in geometry.same_begins(axis)]
            value = _every_nth(build, value, index + 2, starts)
    return value


def _every_nth(build: Builder, value: str, axis: int, starts: list[int]) -> str:
    """Take every stride-th position. `starts` has an offset for each remainder of the last position by the stride."""
    last = build.op("Sub", build.unsqueeze(build.size(value, axis), [0]), build.integers([1]))
    stride = build.integers([len(starts)])
    if build.opset >= 10:
        start = build.op("Gather", build.integers(starts), build.op("Mod", last, stride))
        return build.op("Slice", value, start, build.integers([TO_THE_END]), build.integers([axis]), stride)
    steps = build.op("Div", last, stride)  # Opset 9 has no Mod, and no Slice with computed bounds.
    start = build.op("Gather", build.integers(starts), build.op("Sub", last, build.op("Mul", steps, stride)))
    count = build.squeeze(build.op("Add", steps, build.integers([1])), [0])
    return build.op("Gather", value, build.op("Add", build.op("Mul", build.count_to(count), stride), start), axis=axis)
