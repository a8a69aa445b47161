"""What the dynamic axes of a model's inputs stand for, and which sizes must agree for it to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import Shape, attribute, is_kind
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.sizes import ScopeSizes
from tf2onnx_ctpad.shapes.expressions import Size, axis_size, symbol
from tf2onnx_ctpad.shapes.traits import Kind

SPATIAL = ("length", "depth", "height", "width")


def input_shapes(root: Scope) -> dict[str, Shape]:
    """Return the shape of each input that has a rank, in the graph's order."""
    names = [value if isinstance(value, str) else value.name for value in root.body.input]
    return {name: shape for name in names if (shape := root.shape(name))}


def input_roles(root: Scope) -> dict[Size, str]:
    """Return a word such as "batch" or "height" for each dynamic axis of the inputs, keyed by its symbol."""
    shapes = input_shapes(root)
    seen = _roles_at_layers(root)
    roles: dict[Size, str] = {}
    for name, shape in shapes.items():
        usual = _usual_roles(shape, is_alone=all(len(other) == 1 for other in shapes.values()))
        own = {axis_size(name, axis): usual[axis] for axis, size in enumerate(shape) if size is None}
        own = {size: seen.get(size, role) for size, role in own.items()}
        is_sequence = len(shape) <= 3 and sum(role in SPATIAL for role in own.values()) == 1
        roles |= {size: "length" if is_sequence and role in SPATIAL else role for size, role in own.items()}
    return roles


def _spatial_roles(count: int) -> list[str]:
    return ["length"] if count == 1 else [*["depth"] * count, "height", "width"][-count:]


def _usual_roles(shape: Shape, is_alone: bool) -> list[str]:
    if len(shape) <= 2:
        return ["length"] if is_alone else ["batch", "length"]
    spatial = _spatial_roles(len(shape) - 2)
    is_channels_first = shape[1] is not None and shape[-1] is None
    return ["batch", "channels", *spatial] if is_channels_first else ["batch", *spatial, "channels"]


def _roles_at_layers(root: Scope) -> dict[Size, str]:
    """A convolution or a pooling shows what each axis is, in whatever layout the model takes it."""
    roles: dict[Size, str] = {}
    for node in root.nodes:
        is_layer = is_kind(node, Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION, Kind.POOLING)
        shape = root.sizes.shape(node.input[0]) if is_layer else None
        if shape and len(shape) > 2:
            for size, role in zip(shape, ["batch", "channels", *_spatial_roles(len(shape) - 2)], strict=True):
                if len(symbols := symbols_in(size)) == 1:
                    roles.setdefault(symbols.pop(), role)
    return roles


def symbols_in(size: Size) -> set[Size]:
    found = set()
    for unknown in size.unknowns:
        found |= set().union(*map(symbols_in, unknown.operands)) if unknown.operands else {symbol(unknown)}
    return found


def sizes_with(root: Scope, replacements: Mapping[Size, Size], fresh: ScopeSizes | None = None) -> ScopeSizes:
    """Return the model's sizes when some symbols of its inputs stand for other sizes."""
    sizes = fresh or ScopeSizes(root)
    for name, shape in input_shapes(root).items():
        own = [axis_size(name, axis) if size is None else Size(size) for axis, size in enumerate(shape)]
        if None in shape:
            sizes.assume(name, [replacements.get(size, size) for size in own])
    return sizes


def concatenated_sizes(sizes: ScopeSizes, node: NodeProto) -> Iterator[set[Size]]:
    """Yield, for each axis of a Concat but the one that it joins, the sizes that must be equal."""
    shapes = [shape for name in node.input if (shape := sizes.shape(name))] if is_kind(node, Kind.CONCAT) else []
    for axis, column in enumerate(zip(*shapes, strict=False)):
        if axis != attribute(node, "axis") % len(shapes[0]):
            yield set(column)
