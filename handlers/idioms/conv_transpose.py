"""Transposed convolutions, which get explicit pads in place of the arithmetic that computes their output size.

    BiasAdd(Conv2DBackpropInput(Shape(x) * 2, w, x, SAME), b)  ->  ConvTranspose(x, w, b, pads=[0, 0, 1, 1])

Where the output size is not proved to be a multiple of the input's plus a constant, a Slice cuts it at run time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Axis, Window, flat
from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.shapes.expressions import Size, element
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom
from tf2onnx_ctpad_handlers.matching.dilations import dilation_between
from tf2onnx_ctpad_handlers.ops.convolution import weights_for_onnx
from tf2onnx_ctpad_handlers.ops.op import Op

DEPTHWISE = "DepthwiseConv2dNativeBackpropInput"
SPATIAL_RANKS = {"Conv2DBackpropInput": 2, "Conv3DBackpropInputV2": 3, DEPTHWISE: 2}
_ANY_LARGE_SIZE = 1 << 20


@dataclass(frozen=True)
class LayerPlan:
    """The matched node's inputs are the data, the filter, the bias if `has_bias`, then the sizes if `needs_sizes`."""

    axes: tuple[Axis, ...]
    pads: tuple[Window | None, ...]  # These are the forward convolution's, with None for SAME.
    windows: tuple[Window | None, ...]  # An entry is None where the output size is known only at run time.
    channels_last: bool
    channels: int
    groups: int
    groups_proved: bool
    spatial_sizes_only: bool
    is_depthwise: bool
    has_bias: bool = False

    @property
    def needs_sizes(self) -> bool:
        return None in self.windows or not self.groups_proved

    @property
    def to_channels_first(self) -> list[int]:
        rank = len(self.axes)
        return [0, rank + 1, *range(1, rank + 1)] if self.channels_last else list(range(rank + 2))


def _pattern(context: Context, node: Node) -> None:
    if node.name in context.conversion.bfloat16_layers:
        raise LayerError(node.name, "onnxruntime has no bfloat16 ConvTranspose: use float16 or float32")
    requested, filters, data, *bias = node.input  # TFLite adds a bias.
    plan = _plan(context, node)
    last = node
    if not bias and (dilated := _as_dilated(context, node, plan)):
        plan, data, last = dilated
        _absorb(context, node, last)
    if not bias and (bias_add := context.follower(last, "BiasAdd")) and _adds_per_channel(bias_add, plan):
        bias = [bias_add.input[1]]
        _absorb(context, node, bias_add)
    if None in plan.windows and context.graph.opset < 10:
        raise LayerError(node.name, "its output size is known only at run time, which needs opset 10 or later")
    context.replace(node, [data, filters, *bias, *[requested] * plan.needs_sizes], replace(plan, has_bias=bool(bias)))


def _plan(context: Context, node: Node) -> LayerPlan:
    graph, sizes = context.graph, context.sizes
    requested, filters, data = node.input[:3]
    rank = SPATIAL_RANKS[node.type]
    channels_last = not node.data_format.startswith("NC")
    spatial = range(1, rank + 1) if channels_last else range(2, rank + 2)
    channel_axis = rank + 1 if channels_last else 1
    if graph.opset < 7:
        raise LayerError(node.name, f"opset {graph.opset} is too old: use opset 9 or later")
    if graph.get_dtype(data) not in (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE):
        dtype = TensorProto.DataType.Name(graph.get_dtype(data) or 0).lower()
        raise LayerError(node.name, f"onnxruntime has no {dtype} ConvTranspose: use float16, float32 or float64")
    filter_shape = graph.get_shape(filters)
    if filter_shape is None or len(filter_shape) != rank + 2 or min(filter_shape[:-1]) < 1:
        raise LayerError(node.name, f"its filter's kernel size and output channels must be static, not {filter_shape}")
    if graph.get_rank(data) not in (None, rank + 2):
        raise LayerError(node.name, f"its input must have rank {rank + 2}: declare the shapes of the model's inputs")

    strides, dilations = (_spatial_attribute(node, name, spatial) for name in ("strides", "dilations"))
    axes = tuple(map(Axis, filter_shape[:rank], strides, dilations))
    pads = _forward_pads(node, spatial)

    wanted = sizes.values(requested)
    spatial_only = wanted is not None and wanted.shape == (rank,)

    def output_size(axis: int) -> Size:
        position = axis - spatial[0] if spatial_only else axis
        size = element(requested, axis) if wanted is None else wanted[position]
        static = (sizes.declared_shape(node.output[0]) or [None] * (rank + 2))[axis]
        return size if static is None or size.value is not None else Size(static)

    windows = tuple(
        _window(node.name, axis, sizes.dimension(data, index), output_size(index), pad)
        for axis, index, pad in zip(axes, spatial, pads, strict=True)
    )
    # TensorFlow's inferred shape does not count here: it assumes one group when it cannot see the sizes.
    per_group = filter_shape[-2]
    is_depthwise = node.type == DEPTHWISE
    channels = None
    if spatial_only or is_depthwise:
        channels = per_group
    elif wanted is not None:
        channels = wanted[channel_axis].value
    if channels is not None and (channels < 1 or channels % per_group):
        raise LayerError(node.name, f"{channels} output channels are not a multiple of the filter's {per_group}")
    groups = per_group if is_depthwise else (channels or per_group) // per_group
    groups_proved = channels is not None
    channels = channels or per_group
    return LayerPlan(axes, pads, windows, channels_last, channels, groups, groups_proved, spatial_only, is_depthwise)


def _spatial_attribute(node: Node, name: str, spatial: range) -> list[int]:
    values = list(node.get_attr_value(name) or [1] * (len(spatial) + 2))
    others = [value for axis, value in enumerate(values) if axis not in spatial]
    if others != [1, 1] or min(values) < 1:
        raise LayerError(node.name, f"{name}={values} must be positive, and 1 for the batch and the channels")
    return [values[axis] for axis in spatial]


def _forward_pads(node: Node, spatial: range) -> tuple[Window | None, ...]:
    padding = node.get_attr_value("padding", b"").decode()
    if padding == "EXPLICIT":
        values = node.get_attr_value("explicit_paddings")
        return tuple(Window(values[2 * axis], values[2 * axis + 1]) for axis in spatial)
    if padding not in ("SAME", "VALID"):
        raise LayerError(node.name, f"its padding {padding!r} is not SAME, VALID or EXPLICIT")
    return (None if padding == "SAME" else Window(),) * len(spatial)


def _window(name: str, axis: Axis, size: Size, out: Size, pads: Window | None) -> Window | None:
    if out.value is not None:
        # TensorFlow accepts only one input size for a given output size, so a dynamic input can only have that one.
        example_out = out.value
        example_size = geometry.tensorflow_input_size(axis, out.value, pads) if size.value is None else size.value
        described = f"an output size of {example_out} from an input size of {example_size}"
    elif (surplus := (out - size * axis.stride).value) is not None:
        example_size, example_out = _ANY_LARGE_SIZE, _ANY_LARGE_SIZE * axis.stride + surplus
        described = f"an output size of n * {axis.stride} {surplus:+} from an input size of n"
    else:
        return None
    if min(example_size, example_out) < 1 or geometry.tensorflow_input_size(axis, example_out, pads) != example_size:
        raise LayerError(
            name, f"it asks for {described}, which TensorFlow rejects at kernel {axis.kernel} and stride {axis.stride}"
        )
    return geometry.tensorflow_window(axis, example_size, example_out, pads)


def _adds_per_channel(bias_add: Node, plan: LayerPlan) -> bool:
    same_layout = bias_add.data_format.startswith("NC") != plan.channels_last
    return same_layout and bias_add.graph.get_shape(bias_add.input[1]) in ([plan.channels], [-1])


def _absorb(context: Context, node: Node, follower: Node) -> None:
    """Drop `follower`, whose work `node` now does."""

    def edit() -> None:
        graphs.become(follower, "Identity", follower.input[:1])
        for tensor in {node.output[0], follower.input[0]}:
            context.graph.set_shape(tensor, context.graph.get_shape(follower.output[0]))

    context.edit(edit)


def _as_dilated(context: Context, node: Node, plan: LayerPlan) -> tuple[LayerPlan, str, Node] | None:
    """Return the plan, input and last node of a dilated layer, which Keras 2 puts between two rearranging ops."""
    to_batch, to_space = context.producer(node.input[2], "SpaceToBatchND"), context.follower(node, "BatchToSpaceND")
    if to_batch is None or to_space is None or not plan.channels_last:
        return None
    if set(plan.pads) != {Window()} or any(axis != Axis(axis.kernel) for axis in plan.axes) or not plan.groups_proved:
        return None
    found = dilation_between(context, to_batch, to_space)
    if found is None or len(found.rates) != len(plan.axes) or max(flat(found.pads)) > 0:
        return None
    axes = tuple(Axis(axis.kernel, 1, rate) for axis, rate in zip(plan.axes, found.rates, strict=True))
    return replace(plan, axes=axes, windows=tuple(Window() - pads for pads in found.pads)), to_batch.input[0], to_space


def _shape(op: Operation, plan: LayerPlan) -> Sizes:
    order = plan.to_channels_first
    shape: list[Size | None] = list(op.shape())
    shape[order[1]] = Size(plan.channels) if plan.groups_proved else None
    for index, (axis, window) in enumerate(zip(plan.axes, plan.windows, strict=True)):
        position = order[index + 2]
        if window is None:
            shape[position] = op.values(len(op.inputs) - 1)[index if plan.spatial_sizes_only else position]
        else:
            shape[position] = op.shape()[position] * axis.stride + window.output_size(axis, 0)
    return shape


def _emit(op: Op, plan: LayerPlan) -> None:
    build = op.build
    inputs = [build.transpose(op.inputs[0], plan.to_channels_first), weights_for_onnx(op, plan.is_depthwise)]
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


IDIOM = Idiom("transposed convolution", tuple(SPATIAL_RANKS), _pattern, _emit, _shape)
