"""The handler that turns a planned TensorFlow node into ConvTranspose with explicit pads."""

from __future__ import annotations

import numpy as np

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window
from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.graph.build import Builder
from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.idioms.conv_transpose import DEPTHWISE, LayerPlan
from tf2onnx_ctpad_handlers.ops.convolution import weights_for_onnx
from tf2onnx_ctpad_handlers.ops.op import Op


def conv_transpose(op: Op) -> None:
    plan = state.current().plans.get(op.node)
    if plan is None:
        raise LayerError(op.node.name, "tf2onnx did not run our planning step, so its internals have moved")
    build = op.build
    inputs = [build.transpose(op.inputs[0], plan.to_channels_first), weights_for_onnx(op, op.type == DEPTHWISE)]
    if plan.has_bias:
        inputs.append(op.inputs[2])

    # An axis with a run-time size gets the longest output that TensorFlow allows, and is cut afterwards.
    windows = [window or Window(0, 1 - axis.stride) for window, axis in zip(plan.windows, plan.axes, strict=True)]
    value = op.main(
        "ConvTranspose",
        *inputs,
        group=plan.groups,
        kernel_shape=[axis.kernel for axis in plan.axes],
        strides=[axis.stride for axis in plan.axes],
        dilations=[axis.dilation for axis in plan.axes],
        pads=[window.begin for window in windows] + [max(window.end, 0) for window in windows],
        output_padding=[max(-window.end, 0) for window in windows],
    )
    if plan.needs_sizes:
        value = _fit_to_sizes(build, plan, value, build.as_int64(op.inputs[-1]))
    op.finish(build.transpose(value, np.argsort(plan.to_channels_first).tolist()))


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
