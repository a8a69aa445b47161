"""The handler that turns a planned TensorFlow node into ConvTranspose with explicit pads."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper
from tf2onnx import utils

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window
from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.graph.build import Builder
from tf2onnx_ctpad_handlers import Graph, Node, state
from tf2onnx_ctpad_handlers.editing import replace_node
from tf2onnx_ctpad_handlers.patterns.layer_plan import DEPTHWISE, LayerPlan


class ConvTranspose:
    @classmethod
    def version_1(cls, ctx: Graph, node: Node, **kwargs: Any) -> None:
        plan = state.current().plans.get(node)
        if plan is None:
            raise LayerError(node.name, "tf2onnx did not run our planning step, so its internals have moved")
        build = Builder(ctx.opset, utils.make_name, node.name)
        data, filters = node.input[:2]
        dtype = helper.tensor_dtype_to_np_dtype(ctx.get_dtype(data))
        # Without a bias, tf2onnx's optimiser takes any following Add of the right length for one, on any axis.
        bias = node.input[2] if plan.has_bias else build.constant(np.zeros(plan.channels, dtype))
        inputs = [build.transpose(data, plan.to_channels_first), _weights(ctx, node, build, filters), bias]

        # An axis with a run-time size gets the longest output that TensorFlow allows, and is cut afterwards.
        windows = [window or Window(0, 1 - axis.stride) for window, axis in zip(plan.windows, plan.axes, strict=True)]
        value = build.op(
            "ConvTranspose",
            *inputs,
            group=plan.groups,
            kernel_shape=[axis.kernel for axis in plan.axes],
            strides=[axis.stride for axis in plan.axes],
            dilations=[axis.dilation for axis in plan.axes],
            pads=[window.begin for window in windows] + [max(window.end, 0) for window in windows],
            output_padding=[max(-window.end, 0) for window in windows],
        )
        build.nodes[-1].name = node.name
        if plan.needs_sizes:
            value = _fit_to_sizes(build, plan, value, build.as_int64(node.input[-1]))
        build.transpose(value, np.argsort(plan.to_channels_first).tolist())
        replace_node(ctx, node, build.finish(node.output[0]))


def _weights(ctx: Graph, node: Node, build: Builder, filters: str) -> str:
    """TensorFlow's [kernel..., out / groups, in] as ONNX's [in, out / groups, kernel...]."""
    shape = ctx.get_shape(filters)
    rank = len(shape) - 2
    if node.type == DEPTHWISE:  # [kernel..., channels, multiplier]: one group for each channel
        return build.transpose(build.reshape(filters, [*shape[:rank], 1, -1]), [rank + 1, rank, *range(rank)])
    return _transposed(ctx, build, filters, [rank + 1, rank, *range(rank)])


def _transposed(ctx: Graph, build: Builder, tensor: str, perm: list[int]) -> str:
    """Transpose at the source, since runtimes recognise fake-quantized weights only right behind their dequantizer."""
    producer = ctx.get_node_by_output(tensor)
    if producer.is_const():
        return build.constant(producer.get_tensor_value(as_list=False).transpose(perm), "weights")
    if producer.type == "Identity":
        return _transposed(ctx, build, producer.input[0], perm)
    if producer.type not in ("QuantizeLinear", "DequantizeLinear"):
        return build.transpose(tensor, perm)
    per_axis = ctx.opset >= 13 and ctx.get_shape(producer.input[1]) not in ([], [1])
    axis = perm.index(producer.get_attr_value("axis", 1) % len(perm)) if per_axis else None
    return build.op(producer.type, _transposed(ctx, build, producer.input[0], perm), *producer.input[1:], axis=axis)


def _fit_to_sizes(build: Builder, plan: LayerPlan, value: str, sizes: str) -> str:
    dynamic = [index for index, window in enumerate(plan.windows) if window is None]
    if dynamic:
        positions = dynamic if plan.spatial_sizes_only else [plan.to_channels_first[index + 2] for index in dynamic]
        outs = build.op("Gather", sizes, build.integers(positions))
        begins = _begins(build, plan, dynamic, outs)
        ends, axes = build.op("Add", begins, outs), build.integers(index + 2 for index in dynamic)
        value = build.op("Slice", value, begins, ends, axes, role="window")
    if not plan.groups_proved:
        # We assumed one group. This Reshape moves nothing, but fails the run if the sizes ask for other channels.
        value = build.op("Reshape", value, build.op("Gather", sizes, build.integers(plan.to_channels_first)))
    return value


def _begins(build: Builder, plan: LayerPlan, dynamic: list[int], outs: str) -> str:
    given = [pads.begin for index in dynamic if (pads := plan.pads[index]) is not None]
    if given:
        return build.integers(given)
    tables = [geometry.same_begins(plan.axes[index]) for index in dynamic]
    if all(len(set(table)) == 1 for table in tables):
        return build.integers(table[0] for table in tables)
    # SAME's leading pad depends on the output size modulo the stride: look it up, in one table for all axes.
    phases = build.op("Mod", build.op("Sub", outs, build.integers([1])), build.integers(map(len, tables)))
    rows = build.op("Add", phases, build.integers(np.cumsum([0, *map(len, tables[:-1])])))
    return build.op("Gather", build.integers(begin for table in tables for begin in table), rows)
