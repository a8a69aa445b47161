"""Dilated convolutions, which TensorFlow writes as a plain one on a rearranged input.

BatchToSpaceND(Conv(SpaceToBatchND(x, rates), VALID), rates)  ->  Conv(x, dilations=rates)
"""

from __future__ import annotations

from tf2onnx_ctpad.conv_transpose.geometry import Window, flat
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.matching.dilations import dilation_between


def _pattern(context: Context, convolution: Node) -> None:
    rank = 5 if convolution.type == "Conv3D" else 4
    first, last, axes = _with_unit_axis(context, convolution) or (convolution, convolution, list(range(rank)))
    to_batch, to_space = context.producer(first.input[0], "SpaceToBatchND"), context.follower(last, "BatchToSpaceND")
    if to_batch is None or to_space is None:
        return
    steps = [*(convolution.get_attr_value("strides") or ()), *(convolution.get_attr_value("dilations") or ())]
    if convolution.get_attr_value("padding") != b"VALID" or set(steps) != {1}:
        raise NearMiss("it has padding, strides or a dilation of its own")
    found = dilation_between(context, to_batch, to_space)
    if found is None or min(flat(found.pads)) < 0:
        raise NearMiss("the padding before it and the crop behind it are not proved to leave constant pads")
    spatial = range(2, rank) if convolution.data_format.startswith("NC") else range(1, rank - 1)
    dilations = [1] * rank
    pads = [0] * 2 * rank
    for axis, rate, window in zip(axes[1:], found.rates, found.pads, strict=False):
        if axis not in spatial and (rate, window) != (1, Window()):
            raise NearMiss("its channels are moved into the batch")
        dilations[axis] = rate
        pads[2 * axis : 2 * axis + 2] = window.begin, window.end

    def dilate() -> None:
        graph = context.graph
        convolution.set_attr("dilations", dilations)
        convolution.set_attr("padding", "EXPLICIT")
        convolution.set_attr("explicit_paddings", pads)
        graph.replace_input(first, first.input[0], to_batch.input[0], 0)
        graphs.become(to_space, "Identity", last.output[:1])
        graph.set_shape(last.output[0], graph.get_shape(to_space.output[0]))
        if first is not convolution:
            for node, outside, unit in ((first, to_batch.input[0], 1), (convolution, to_space.output[0], -1)):
                known = dict(zip(axes, graph.get_shape(outside) or [-1] * len(axes), strict=True))
                graph.set_shape(node.output[0], [known.get(axis, unit) for axis in range(rank)])

    context.edit(dilate)


def _with_unit_axis(context: Context, convolution: Node) -> tuple[Node, Node, list[int]] | None:
    """For a 1D convolution, return the ExpandDims before it, the Squeeze behind it, and the axes that are not added."""
    before, after = context.producer(convolution.input[0], "ExpandDims"), context.follower(convolution, "Squeeze")
    if before is None or after is None or context.follower(before, convolution.type) is not convolution:
        return None
    added = [axis % 4 for axis in context.sizes.integers(before.input[1]) or [0]]
    removed = [axis % 4 for axis in after.get_attr_value("squeeze_dims", [])]
    if convolution.type == "Conv3D" or removed != added or added == [0]:
        return None
    return before, after, [axis for axis in range(4) if axis not in added]


IDIOM = Idiom("a dilated convolution", ("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _pattern)
