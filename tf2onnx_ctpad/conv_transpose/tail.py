"""What follows a layer: the quantizer that must stay next to it, and the crops that can join its window.

Other tools rename nodes, so what we emitted earlier is known by its arithmetic alone: a Slice is ours if it is
the one that `crop` would put behind that layer.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.conv_transpose import geometry
from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad.ir.nodes import attribute, is_op
from tf2onnx_ctpad.ir.operands import integers, sliced_axes


@dataclass(frozen=True)
class Tail:
    quantizer: tuple[NodeProto, ...]  # An optional activation, then QuantizeLinear. Our crop goes after them.
    slices: tuple[NodeProto, ...]
    windows: Windows  # The layer's own windows, plus what `slices` remove.
    cropped: Windows  # What `slices` remove.
    has_foreign_slice: bool  # Whether `slices` include any that is not our crop.
    is_cut_at_run_time: bool


def read_tail(layer: Layer, own: Windows, any_slice: bool) -> Tail:
    """Read the nodes after `layer`, absorbing our crop so its strategy can change, and any Slice with `any_slice`."""
    quantizer = quantizer_after(layer)
    value = (quantizer or (layer.node,))[-1].output[0]
    slices: list[NodeProto] = []
    windows = own
    has_foreign_slice = False
    while (node := layer.scope.sole_consumer(value)) is not None and node.input[:1] == [value]:
        merged = _merged(layer, windows, node)
        if merged is None:
            break
        is_ours = not slices and _is_rest_of(layer, own, merged)
        if not is_ours and not any_slice:
            break
        has_foreign_slice |= not is_ours
        slices.append(node)
        windows = merged
        value = node.output[0]
    return Tail(
        quantizer,
        tuple(slices),
        windows,
        cropped=tuple(whole - part for whole, part in zip(windows, own, strict=True)),
        has_foreign_slice=has_foreign_slice,
        is_cut_at_run_time=any(_cuts_at_run_time(layer, own, node) for node in layer.scope.consumers(value)),
    )


def _is_rest_of(layer: Layer, own: Windows, whole: Windows) -> bool:
    """Return whether `crop`, asked for `whole`, would give the layer `own` and leave the rest to another node."""
    forms = map(geometry.symmetric, whole, layer.strides)
    return whole != own and tuple(form.window for form in forms) == own


def _cuts_at_run_time(layer: Layer, own: Windows, node: NodeProto) -> bool:
    """Return whether `node` takes a computed window from an axis on which the layer gives its longest output."""
    if is_op(node, "Slice") and integers(layer.scope, node, "ends", 2) is None:
        axes = integers(layer.scope, node, "axes", 3) or []
    elif is_op(node, "Gather") and layer.scope.constant(node.input[1]) is None:  # This is the form before opset 10.
        axes = [attribute(node, "axis", 0)]
    else:
        return False
    longest = {axis for axis, stride in enumerate(layer.strides, 2) if own[axis - 2] == Window(0, 1 - stride)}
    return bool(axes) and {axis % (layer.rank + 2) for axis in axes} <= longest


def quantizer_after(layer: Layer) -> tuple[NodeProto, ...]:
    scope = layer.scope
    chain = []
    value = layer.node.output[0]
    for op_types in (("Relu", "Clip"), ("QuantizeLinear",)):
        node = scope.sole_consumer(value)
        if node is not None and is_op(node, *op_types) and node.input[0] == value:
            chain.append(node)
            value = node.output[0]
    if not chain or not is_op(chain[-1], "QuantizeLinear") or attribute(chain[-1], "block_size", 0):
        return ()
    per_tensor = scope.shape(chain[-1].input[1]) in ((), (1,))
    return tuple(chain) if per_tensor or attribute(chain[-1], "axis", 1) % (layer.rank + 2) < 2 else ()


def _merged(layer: Layer, windows: Windows, node: NodeProto) -> Windows | None:
    changed = sliced_axes(layer.scope, node, layer.rank + 2)
    if changed is None or min(changed, default=2) < 2:
        return None
    merged = list(windows)
    for axis, bounds in changed.items():
        index = axis - 2
        size = layer.sizes[index]
        if bounds is None:
            return None
        if size is not None and layer.kernel:
            length = windows[index].output_size(layer.axes[index], size)
            start, stop, _ = slice(bounds.start, bounds.end).indices(length)
            if start >= stop:
                return None  # A convolution cannot have an empty output.
            merged[index] += Window(start, length - stop)
        elif bounds.start >= 0 and (bounds.end is None or bounds.end < 0):
            merged[index] += Window(bounds.start, -(bounds.end or 0))
            if not layer.kernel or merged[index].output_size(layer.axes[index], 1) < 1:
                return None  # The output must not be empty at any input size.
        else:
            return None
    return tuple(merged)


def pass_quantizer(layer: Layer, quantizer: tuple[NodeProto, ...], build: Builder) -> tuple[NodeProto, Builder, str]:
    """Feed the builder's result through `quantizer`. Return its last node, that node's builder and its value."""
    owner = layer.node
    value = build.nodes[-1].output[0]
    for node in quantizer:  # Each stays in its place, since its other inputs may be computed just before it.
        layer.scope.replace(owner, build.nodes)
        owner = node
        build = layer.scope.builder(layer.name)
        value = build.like(node, [value, *node.input[1:]])
    return owner, build, value


def attach_tail(layer: Layer, tail: Tail, build: Builder, rest: Windows) -> None:
    """Queue the replacement of the layer and its tail by the builder's nodes, the quantizer and a crop of `rest`."""
    scope = layer.scope
    cropped = {axis: window for axis, window in enumerate(rest, 2) if window != Window()}
    old_crop_fits = not tail.has_foreign_slice and rest == tail.cropped
    if old_crop_fits or not (cropped or tail.slices):
        scope.replace(layer.node, build.finish(layer.node.output[0]))
        return
    output = (layer.node, *tail.quantizer, *tail.slices)[-1].output[0]
    for node in tail.slices:
        scope.replace(node, [])
    owner, build, value = pass_quantizer(layer, tail.quantizer, build)
    if cropped:
        starts = [window.begin for window in cropped.values()]
        ends = [-window.end or TO_THE_END for window in cropped.values()]
        build.slice(value, starts, ends, list(cropped), role="crop")
    scope.replace(owner, build.finish(output))
