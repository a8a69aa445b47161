"""Deciding each layer's window while the graph is still TensorFlow's, and cutting loose the arithmetic it replaces."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Axis, Window, flat
from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.symbolic.expressions import Linear
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import bypass, sole_consumer
from tf2onnx_ctpad_handlers.idioms.dilated import dilation_between
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes, static_size
from tf2onnx_ctpad_handlers.state import Conversion

DEPTHWISE = "DepthwiseConv2dNativeBackpropInput"
SPATIAL_RANKS = {"Conv2DBackpropInput": 2, "Conv3DBackpropInputV2": 3, DEPTHWISE: 2}
_ANY_LARGE_SIZE = 1 << 20


@dataclass(frozen=True)
class LayerPlan:
    """The planned node's inputs are the data, the filter, the bias if `has_bias`, then the sizes if `needs_sizes`."""

    axes: tuple[Axis, ...]
    pads: tuple[Window | None, ...]  # the forward convolution's; None for SAME
    windows: tuple[Window | None, ...]  # None where the output size is known only at run time
    channels_last: bool
    channels: int
    groups: int
    groups_proved: bool
    spatial_sizes_only: bool
    has_bias: bool = False

    @property
    def needs_sizes(self) -> bool:
        return None in self.windows or not self.groups_proved

    @property
    def to_channels_first(self) -> list[int]:
        rank = len(self.axes)
        return [0, rank + 1, *range(1, rank + 1)] if self.channels_last else list(range(rank + 2))


def plan_layers(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    op_types = set(SPATIAL_RANKS) - conversion.ops_of_the_user
    layers = [node for node in graph.get_nodes() if node.type in op_types and node not in conversion.plans]
    for node in layers:
        if node.name in conversion.bfloat16_layers:
            raise LayerError(node.name, "onnxruntime has no bfloat16 ConvTranspose: use float16 or float32")
        conversion.plans[node] = _plan_and_rewire(graph, node, sizes)
    return bool(layers)


def _plan_and_rewire(graph: Graph, node: Node, sizes: SymbolicSizes) -> LayerPlan:
    requested, filters, data, *bias = node.input  # TFLite adds a bias
    plan = _plan(graph, node, sizes)
    if not bias and (collapsed := _collapse_dilation(graph, node, plan, sizes)):
        plan, data = collapsed
    if not bias and (follower := sole_consumer(graph, node, "BiasAdd")) and _adds_per_channel(graph, follower, plan):
        bias = [follower.input[1]]
        _bypass(graph, follower, node)
    plan = replace(plan, has_bias=bool(bias))
    if None in plan.windows and graph.opset < 10:
        raise LayerError(node.name, "its output size is known only at run time, which needs opset 10 or later")
    inputs = [data, filters, *bias]
    if plan.needs_sizes:
        inputs.append(requested)
    graph.replace_inputs(node, inputs)
    return plan


def _plan(graph: Graph, node: Node, sizes: SymbolicSizes) -> LayerPlan:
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

    wanted = sizes.evaluate(requested)
    spatial_only = wanted is not None and wanted.shape == (rank,)

    def output_size(axis: int) -> Linear:
        position = axis - spatial[0] if spatial_only else axis
        size = Linear.unknown((requested, axis)) if wanted is None else wanted[position]
        static = static_size(graph, node.output[0], axis)
        return size if static is None or size.value is not None else Linear(static)

    windows = tuple(
        _window(node.name, axis, sizes.dimension(data, index), output_size(index), pad)
        for axis, index, pad in zip(axes, spatial, pads, strict=True)
    )
    # TensorFlow's inferred shape does not count here: it assumes one group when it cannot see the sizes.
    per_group = filter_shape[-2]
    channels = None
    if spatial_only or node.type == DEPTHWISE:
        channels = per_group
    elif wanted is not None:
        channels = wanted[channel_axis].value
    if channels is not None and (channels < 1 or channels % per_group):
        raise LayerError(node.name, f"{channels} output channels are not a multiple of the filter's {per_group}")
    groups = per_group if node.type == DEPTHWISE else (channels or per_group) // per_group
    return LayerPlan(
        axes, pads, windows, channels_last, channels or per_group, groups, channels is not None, spatial_only
    )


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


def _window(name: str, axis: Axis, size: Linear, out: Linear, pads: Window | None) -> Window | None:
    if out.value is not None:
        # TensorFlow accepts only one input size for a given output size, so a dynamic input can only have that one.
        example_out = out.value
        example_size = geometry.tensorflow_input_size(axis, out.value, pads) if size.value is None else size.value
        described = f"an output size of {example_out} from an input size of {example_size}"
    elif (surplus := (out - size.times(axis.stride)).value) is not None:
        example_size, example_out = _ANY_LARGE_SIZE, _ANY_LARGE_SIZE * axis.stride + surplus
        described = f"an output size of n * {axis.stride} {surplus:+} from an input size of n"
    else:
        return None
    if min(example_size, example_out) < 1 or geometry.tensorflow_input_size(axis, example_out, pads) != example_size:
        raise LayerError(
            name, f"it asks for {described}, which TensorFlow rejects at kernel {axis.kernel} and stride {axis.stride}"
        )
    return geometry.tensorflow_window(axis, example_size, example_out, pads)


def _adds_per_channel(graph: Graph, bias_add: Node, plan: LayerPlan) -> bool:
    same_layout = bias_add.data_format.startswith("NC") != plan.channels_last
    return same_layout and graph.get_shape(bias_add.input[1]) in ([plan.channels], [-1])


def _bypass(graph: Graph, follower: Node, node: Node) -> None:
    """`node` now does `follower`'s work too."""
    bypass(graph, follower, follower.input[0])
    for tensor in {node.output[0], follower.input[0]}:
        graph.set_shape(tensor, graph.get_shape(follower.output[0]))


def _collapse_dilation(graph: Graph, node: Node, plan: LayerPlan, sizes: SymbolicSizes) -> tuple[LayerPlan, str] | None:
    """Keras 2 writes a dilated layer as SpaceToBatchND, a plain VALID layer and BatchToSpaceND."""
    spread, gather = node.inputs[2], sole_consumer(graph, node, "BatchToSpaceND")
    if gather is None or spread is None or spread.type != "SpaceToBatchND" or not plan.channels_last:
        return None
    if set(plan.pads) != {Window()} or any(axis != Axis(axis.kernel) for axis in plan.axes) or not plan.groups_proved:
        return None
    found = dilation_between(spread, gather, sizes)
    if found is None or len(found.rates) != len(plan.axes) or max(flat(found.pads)) > 0:
        return None
    _bypass(graph, gather, node)
    axes = tuple(Axis(axis.kernel, 1, rate) for axis, rate in zip(plan.axes, found.rates, strict=True))
    return replace(plan, axes=axes, windows=tuple(Window() - pads for pads in found.pads)), spread.input[0]
