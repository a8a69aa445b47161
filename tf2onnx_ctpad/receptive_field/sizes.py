"""A model's sizes when its dynamic axes have given lengths, and which lengths it takes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from onnx import NodeProto

from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layer
from tf2onnx_ctpad.conv_transpose.windows import resolve
from tf2onnx_ctpad.ir.axes import SPATIAL, input_roles, input_shapes, sizes_with
from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op, is_transposed_convolution
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.size_multiples import size_multiples, sizes_to_agree, total_stride
from tf2onnx_ctpad.ir.sizes import ScopeSizes
from tf2onnx_ctpad.shapes.expressions import Size, axis_size
from tf2onnx_ctpad.shapes.onnx_operation import OnnxOperation
from tf2onnx_ctpad.shapes.operation import Operation, Sizes, Unproved
from tf2onnx_ctpad.shapes.traits import Kind

_MOST_TRIED = 1024


@dataclass(frozen=True)
class InputAxis:
    """An axis that one input has, or that several have in common."""

    role: str  # such as "height"
    places: tuple[tuple[str, int], ...]  # Each input's name, and the axis' position in it.


Lengths = Mapping[InputAxis, Size | int]


def dynamic_axes(root: Scope, shapes: Mapping[str, tuple[int, ...]] | None = None) -> list[InputAxis]:
    """Axes of one role count as one, unless the `shapes` that will be fed say otherwise."""
    roles, found = input_roles(root), defaultdict(list)
    for name, shape in input_shapes(root).items():
        for axis in (axis for axis, size in enumerate(shape) if size is None and (shapes is None or name in shapes)):
            found[roles[axis_size(name, axis)], shapes and shapes[name][axis]].append((name, axis))
    return [InputAxis(role, tuple(places)) for (role, _), places in found.items()]


class _AsRun(ScopeSizes):
    """These sizes also follow a SAME transposed convolution, in the way that onnxruntime reads it."""

    def producer(self, tensor: str) -> OnnxOperation | None:
        op, node = super().producer(tensor), self._scope.producer(tensor)
        if op and node and is_transposed_convolution(node):
            op.own_rule = partial(_layer_shape, read_layer(self._scope, node))
        return op


def _layer_shape(layer: Layer, op: Operation) -> Sizes:
    if not layer.kernel or (windows := resolve(layer, "ort")) is None:
        raise Unproved
    batch, _, *sizes = op.shape()
    parts = zip(sizes, layer.axes, windows, strict=True)
    spatial = [(size - 1) * axis.stride + (axis.span - window.begin - window.end) for size, axis, window in parts]
    return [batch, op.shape(1)[1] * layer.group, *spatial]


def sizes_at(root: Scope, lengths: Lengths) -> ScopeSizes:
    given = {axis_size(*place): Size(0) + length for axis, length in lengths.items() for place in axis.places}
    return sizes_with(root, given, _AsRun(root))


def takes(root: Scope, axis: InputAxis, length: int) -> bool:
    """Return False if the model is proved to fail at this length, whatever its other sizes are."""
    sizes = sizes_at(root, {axis: length})
    for node in root.nodes:
        pairs = (pair for own in sizes_to_agree(sizes, node) for pair in itertools.combinations(own, 2))
        if any(_differ(*pair) for pair in pairs) or _is_too_short(sizes, node):
            return False
    return True


def _differ(first: Size, second: Size) -> bool:
    """Also tell `24 * width` from `25 * width`."""
    gap = first - second
    is_multiple = len(first.terms) == len(second.terms) == len(gap.terms) == 1 and not first.constant + second.constant
    return bool(gap.value) or is_multiple


def _is_too_short(sizes: ScopeSizes, node: NodeProto) -> bool:
    is_reflection = is_op(node, "Pad") and attribute(node, "mode") == b"reflect"
    op = sizes.producer(node.output[0]) if is_reflection or is_kind(node, Kind.CONVOLUTION, Kind.POOLING) else None
    try:
        if op is None:
            return any(size.value == 0 for name in node.output[:1] for size in (sizes.shape(name) or ())[1:])
        if is_reflection:
            pads = op.integers(1, "pads")
            least = [max(pair) + 1 for pair in zip(pads, pads[len(pads) // 2 :], strict=False)]
        else:
            least = [1, 1, *(1 if item.padding is None else item.span - item.padding for item in op.windows())]
        return any((size.value or math.inf) < limit for size, limit in zip(op.shape(), least, strict=True))
    except (Unproved, ValueError):
        return False


def next_taken(root: Scope, axis: InputAxis, length: int) -> int | None:
    """Return `length` if the model takes it, and otherwise a slightly larger one that it does."""
    multiple = total_stride(root)
    divisors = (number for number in range(1, multiple + 1) if multiple % number == 0)
    likely = sorted({-(-length // number) * number for number in divisors})
    return next((size for size in (*likely, *range(length, length + _MOST_TRIED)) if takes(root, axis, size)), None)


def why_not_taken(root: Scope, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Return which length the model is proved to fail at, and the multiple that it misses."""
    declared = input_shapes(root)
    shapes = {name: shape for name, shape in shapes.items() if name in declared and len(shape) == len(declared[name])}
    for axis in (axis for axis in dynamic_axes(root, shapes) if axis.role in SPATIAL):
        name, index = axis.places[0]
        length = shapes[name][index]
        if (nearest := next_taken(root, axis, length)) not in (None, length):
            found = size_multiples(root)
            multiple = found.to_run.get(axis.role, 1) if found else 1
            is_missed = length % multiple and not (nearest or 0) % multiple
            need = f"needs a multiple of {multiple}, such as {nearest}" if is_missed else f"takes {nearest} next"
            return f"the {axis.role} of {name!r} is {length}, and the model {need}"
    return None
