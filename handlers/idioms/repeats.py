"""UpSampling, which Keras writes for each axis as Tile between two reshapes, or as Split and Concat.

Reshape(Tile(ExpandDims(x, 2), [1, 1, 2, 1]), [n, 2 * length, c])  ->  Resize(x, scales=[1, 2, 1], nearest)
"""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.shapes.engine import SymbolicSizes
from tf2onnx_ctpad.shapes.expressions import ONE, Size, product_of, whole_factor
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss, is_reshaping
from tf2onnx_ctpad_handlers.ops.op import Op
from tf2onnx_ctpad_handlers.ops.resize import RESIZABLE, repeat

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class _Repeat:
    """Beside a 1D convolution, TFLite may give only the input or the result an extra axis 1. `factors` counts it."""

    source: str
    factors: list[int]  # Each element is repeated this often along each axis.
    adds_axis: bool = False
    removes_axis: bool = False


def _pattern(context: Context, node: Node) -> None:
    found = (_by_tiling if node.type in ("Reshape", "Squeeze") else _by_splitting)(context, node)
    if found is None:
        return
    if not _is_spatial(found.factors) or context.graph.get_dtype(node.output[0]) not in RESIZABLE:
        raise NearMiss("Resize cannot repeat these axes, or this type")
    found = _joined(context.found_for(found.source), found)
    context.replace(node, [found.source], found)


def _joined(first: _Repeat | None, second: _Repeat) -> _Repeat:
    if first is None or first.removes_axis or second.adds_axis:
        return second
    factors = [left * right for left, right in zip(first.factors, second.factors, strict=True)]
    return _Repeat(first.source, factors, first.adds_axis, second.removes_axis) if _is_spatial(factors) else second


def _is_spatial(factors: list[int]) -> bool:
    """Return whether only spatial axes are repeated, with the channels either last or first."""
    return 3 <= len(factors) <= 5 and factors[0] == 1 and 1 in (factors[1], factors[-1])


def _by_tiling(context: Context, reshape: Node) -> _Repeat | None:
    sizes = context.sizes
    result = sizes.shape(reshape.output[0]) or []
    tilings: list[Node] = []
    found = None
    node = context.node(reshape.input[0])
    for _ in range(_LONGEST_CHAIN):
        is_tiling = node is not None and node.type in ("Tile", "BroadcastTo")
        if not (is_tiling or is_reshaping(node)):
            break
        tilings = [node, *tilings] if is_tiling else tilings
        shape = sizes.shape(node.input[0]) or []
        ranks = len(shape), len(result)
        before, after = (
            [item[0], ONE, *item[1:]] if sorted(ranks) == [len(item), 4] == [3, 4] else item for item in (shape, result)
        )
        if tilings and len(before) == len(after):
            factors = [whole_factor(size, multiple) or 0 for size, multiple in zip(before, after, strict=True)]
            is_unit_kept = ranks[0] == ranks[1] or factors[1] == 1
            if all(factors) and is_unit_kept and _is_spatial(factors) and _add_up(before, after, tilings, sizes):
                found = _Repeat(node.input[0], factors, ranks == (3, 4), ranks == (4, 3))
        node = context.node(node.input[0])
    if tilings and found is None and context.producer(reshape.input[0]) is tilings[-1]:
        raise NearMiss("its Tile is not proved to put the copies of each element side by side on spatial axes")
    return found


def _add_up(shape: list[Size], result: list[Size], tilings: list[Node], sizes: SymbolicSizes) -> bool:
    """Return whether the tilings turn `shape` into `result` by repeating its elements.

    Tiling an axis of size 1 repeats each block behind it, and that must be the block behind an axis of `shape`.
    """
    shape = list(shape)
    for node in tilings:
        before, after = sizes.shape(node.input[0]), sizes.shape(node.output[0])
        if before is None or after is None or len(before) != len(after):
            return False
        for position in reversed([index for index, size in enumerate(before) if size != after[index]]):
            block = product_of(after[position + 1 :])
            axes = [
                axis
                for axis, size in enumerate(shape)
                if size != result[axis] and product_of(shape[axis + 1 :]) == block
            ]
            if before[position] != ONE or not axes:
                return False
            shape[axes[-1]] *= after[position]
    return shape == result


def _by_splitting(context: Context, concat: Node) -> _Repeat | None:
    sizes = context.sizes
    parts = concat.input[:-1] if concat.type == "ConcatV2" else concat.input
    axis = sizes.integers(concat.input[-1]) if concat.type == "ConcatV2" else [concat.get_attr_value("axis", 0)]
    split = context.producer(parts[0], "Split")
    if split is None or not axis:
        return None
    shape = sizes.shape(split.input[1])
    split_axis = sizes.integers(split.input[0])
    if not shape or not split_axis or (axis[0] - split_axis[0]) % len(shape):
        return None
    count = len(parts) // len(split.output)
    repeated = [name for name in split.output for _ in range(count)]
    if shape[axis[0]].value != len(split.output) or list(parts) != repeated:
        return None
    return _Repeat(split.input[1], [count if index == axis[0] % len(shape) else 1 for index in range(len(shape))])


def _emit(op: Op, found: _Repeat) -> None:
    value = repeat(op, op.build.unsqueeze(op.inputs[0], [1] * found.adds_axis), found.factors)
    op.finish(op.build.squeeze(value, [1] * found.removes_axis))


def _shape(op: Operation, found: _Repeat) -> Sizes:
    batch, *others = op.shape()
    sizes = [size * factor for size, factor in zip([ONE] * found.adds_axis + others, found.factors[1:], strict=True)]
    return [batch, *sizes[found.removes_axis :]]


IDIOM = Idiom("upsampling", ("Reshape", "Squeeze", "ConcatV2", "TFL_CONCATENATION"), _pattern, _emit, _shape)
