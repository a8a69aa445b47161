"""The padding of an op that slides a window: a convolution, a pooling, or the extraction of patches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Axis, Window, flat
from tf2onnx_ctpad.graph.build import TO_THE_END
from tf2onnx_ctpad_handlers.ops.op import Op


def slide(op: Op, axes: Sequence[Axis], add_node: Callable[..., str]) -> str:
    """Call `add_node` with the `strides` and padding that give `op`'s, and return the result with channels first."""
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
    """None if they depend on a size that is not known."""
    if size is not None:
        total = max(axis.full(-(-size // axis.stride)) - size, 0)
        return Window(total // 2, total - total // 2)
    begins = set(geometry.same_begins(axis))
    if len(begins) > 1 or axis.span == axis.stride > 1:  # the second nearly always needs none, and runs faster so
        return None
    return Window(begin := begins.pop(), axis.span - 1 - begin)  # what no window reaches of the end does no harm


def _dense_then_strided(op: Op, axes: Sequence[Axis], pads: list[Window | None], add_node: Callable[..., str]) -> str:
    """On the axes without `pads`, compute every position, and then pick those that TensorFlow would."""
    build = op.build
    if build.opset < 10:
        op.refuse("pads by an amount that depends on its input's size, which needs opset 10 or later")
    dense = [window or Window((axis.span - 1) // 2, axis.span // 2) for axis, window in zip(axes, pads, strict=True)]
    strides = [axis.stride if window else 1 for axis, window in zip(axes, pads, strict=True)]
    value = add_node(strides=strides, pads=flat(tuple(dense)))
    for index, axis in enumerate(axes):
        if pads[index] is None:
            starts = [dense[index].begin - begin for begin in geometry.same_begins(axis)]
            last = build.op("Sub", build.unsqueeze(build.size(value, index + 2), [0]), build.integers([1]))
            start = build.op("Gather", build.integers(starts), build.op("Mod", last, build.integers([axis.stride])))
            bounds = (build.integers([number]) for number in (TO_THE_END, index + 2, axis.stride))
            value = build.op("Slice", value, start, *bounds)
    return value
