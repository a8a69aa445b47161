"""What follows a layer: the quantizer that must stay next to it, and the crops that can join its window."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.conv_transpose.geometry import Window
from tf2onnx_ctpad.conv_transpose.layer import Layer, Windows
from tf2onnx_ctpad.graph.build import TO_THE_END, Builder
from tf2onnx_ctpad.graph.nodes import attribute, is_op
from tf2onnx_ctpad.graph.operands import sliced_axes

_ROLE = "crop"
EXTEND_ROLE = "extend"
RUN_TIME_ROLE = "window"  # in the name of the node that applies a window computed at run time


@dataclass(frozen=True)
class Tail:
    quantizer: tuple[NodeProto, ...]  # an optional activation, then QuantizeLinear; our crop goes behind them
    slices: tuple[NodeProto, ...]
    windows: Windows  # the layer's own, plus what `slices` take
    is_cut_at_run_time: bool
    is_extended: bool

    @property
    def has_foreign_slice(self) -> bool:
        return not all(_has_role(node, _ROLE) for node in self.slices)


def _has_role(node: NodeProto, role: str) -> bool:
    return node.name.rpartition("/")[2].startswith(f"ctpad_{role}")


def read_tail(layer: Layer, windows: Windows, any_slice: bool) -> Tail:
    """Absorb our own crop, so that a repaired model can take another strategy, and others' too with `any_slice`."""
    quantizer = quantizer_after(layer)
    value = (quantizer or (layer.node,))[-1].output[0]
    slices = []
    while (node := layer.scope.sole_consumer(value)) is not None and (any_slice or _has_role(node, _ROLE)):
        merged = _merged(layer, windows, node) if node.input[:1] == [value] else None
        if merged is None:
            break
        slices.append(node)
        windows, value = merged, node.output[0]
    cut, extended = (
        any(_has_role(node, role) for node in layer.scope.consumers(value)) for role in (RUN_TIME_ROLE, EXTEND_ROLE)
    )
    return Tail(quantizer, tuple(slices), windows, cut, extended)


def quantizer_after(layer: Layer) -> tuple[NodeProto, ...]:
    scope, chain, value = layer.scope, [], layer.node.output[0]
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
        index, size = axis - 2, layer.sizes[axis - 2]
        if bounds is None:
            return None
        if size is not None and layer.kernel:
            length = windows[index].output_size(layer.axes[index], size)
            start, stop, _ = slice(bounds.start, bounds.end).indices(length)
            if start >= stop:
                return None  # a convolution cannot have an empty output
            merged[index] += Window(start, length - stop)
        elif bounds.start >= 0 and (bounds.end is None or bounds.end < 0):
            merged[index] += Window(bounds.start, -(bounds.end or 0))
        else:
            return None
    return tuple(merged)


def pass_quantizer(layer: Layer, quantizer: tuple[NodeProto, ...], build: Builder) -> tuple[NodeProto, Builder, str]:
    """Feed the builder's result through `quantizer`. Return its last node, that node's builder and its value."""
    owner, value = layer.node, build.nodes[-1].output[0]
    for node in quantizer:  # each stays in its place, since its other inputs may be computed just before it
        layer.scope.replace(owner, build.nodes)
        owner, build = node, layer.scope.builder(layer.name)
        value = build.like(node, [value, *node.input[1:]])
    return owner, build, value


def attach_tail(layer: Layer, tail: Tail, build: Builder, rest: Windows) -> None:
    """Queue the replacement of the layer and its tail by the builder's nodes, the quantizer and a crop of `rest`."""
    scope = layer.scope
    output = (layer.node, *tail.quantizer, *tail.slices)[-1].output[0]
    cropped = {axis: window for axis, window in enumerate(rest, 2) if window != Window()}
    for node in tail.slices:
        scope.replace(node, [])
    if not cropped and not tail.slices:
        scope.replace(layer.node, build.finish(layer.node.output[0]))
        return
    owner, build, value = pass_quantizer(layer, tail.quantizer, build)
    if cropped:
        starts, ends = [w.begin for w in cropped.values()], [-w.end or TO_THE_END for w in cropped.values()]
        build.slice(value, starts, ends, list(cropped), role=_ROLE)
    scope.replace(owner, build.finish(output))
