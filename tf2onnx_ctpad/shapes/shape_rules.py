"""The shape of an op's result, by the kind of op. A rule may assume that the op runs without an error."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from tf2onnx_ctpad.shapes.expressions import (
    ONE,
    ZERO,
    Size,
    broadcast,
    is_at_most,
    maximum,
    minimum,
    product_of,
    simplest,
)
from tf2onnx_ctpad.shapes.operation import Operation, Sizes, Span, Unproved, constant, lengths
from tf2onnx_ctpad.shapes.traits import Kind


def result_shapes(op: Operation) -> Sequence[Sizes]:
    """Return the shapes of the op's first results."""
    kind = op.traits.kind
    if kind in _FOR_EACH_RESULT:
        return _FOR_EACH_RESULT[kind](op)
    rule = op.own_rule or _FOR_FIRST_RESULT.get(kind)
    return [rule(op)] if rule else []


def broadcast_shapes(*shapes: Sequence[Size]) -> list[Size]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE)
    return [functools.reduce(broadcast, column) for column in columns][::-1]


def _replaced(shape: Sizes, axis: int, *sizes: Size | None) -> Sizes:
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def _elementwise(op: Operation) -> Sizes:
    return broadcast_shapes(*(op.shape(index) for index in range(len(op.inputs)) if op.has_input(index)))


def _reduction(op: Operation) -> Sizes:
    shape = op.shape()
    axes = [op.axis()] if op.traits.kind is Kind.ARG_REDUCTION else op.axes()
    reduced = range(len(shape)) if axes is None else set(map(op.axis_of, axes))
    if op.keeps_reduced_axes():
        return [ONE if axis in reduced else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in reduced]


def _top_k(op: Operation) -> Sequence[Sizes]:
    count = op.values(1)[0] if op.has_input(1) else Size(op.attribute("k", None))
    return [_replaced(op.shape(), op.axis_of(op.axis()), count)] * 2


def _sliding_window(op: Operation) -> Sizes:
    batch, *sizes = op.shape()
    channels = sizes.pop(op.channel_axis() - 1)
    result = [batch, *(op.steps(size, window) for size, window in zip(sizes, op.windows(), strict=True))]
    result.insert(op.channel_axis(), channels if op.traits.kind is Kind.POOLING else op.output_channels())
    return result


def _matrix_product(op: Operation) -> Sizes:
    left, right = op.shape(0), op.shape(1)
    swaps_left, swaps_right = op.transposed_operands()
    rows = [left[-1 if swaps_left else -2]] if len(left) > 1 else []
    columns = [right[-2 if swaps_right else -1]] if len(right) > 1 else []
    return [*broadcast_shapes(left[:-2], right[:-2]), *rows, *columns]


def _einsum(op: Operation) -> Sizes:
    operands, arrow, result = op.attribute("equation", b"").decode().replace(" ", "").partition("->")
    if not arrow:
        raise Unproved
    shapes: dict[str, list[Size]] = defaultdict(list)
    for index, labels in enumerate(operands.replace("...", ".").split(",")):
        rest = op.shape(index)
        dotted = len(rest) - len(labels) + 1
        for label in labels:
            count = dotted if label == "." else 1
            shapes[label], rest = broadcast_shapes(shapes[label], rest[:count]), rest[count:]
    return [size for label in result.replace("...", ".") for size in shapes[label]]


def _recurrent(op: Operation) -> Sequence[Sizes]:
    if op.attribute("layout", 0):
        raise Unproved
    (length, batch, _), (directions, _, units) = op.shape(), op.shape(2)
    return [[length, directions, batch, units], *[[directions, batch, units]] * 2]


def permutation(op: Operation) -> list[int]:
    return op.integers(1, "perm") or list(reversed(range(len(op.shape()))))


def _unsqueeze(op: Operation) -> Sizes:
    shape, axes = op.shape(), op.axes() or []
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, ONE)
    return shape


def _squeeze(op: Operation) -> Sizes:
    axes = op.axes()
    if axes is None:
        return [size for size in op.shape() if constant(size) != 1]
    removed = set(map(op.axis_of, axes))
    return [size for axis, size in enumerate(op.shape()) if axis not in removed]


def _reshape(op: Operation) -> Sizes:
    target = op.reshape_target()
    sizes = lengths(target)
    shape = op.sizes.shape(op.inputs[0])
    if shape is not None and Size(-1) in target and sizes.count(None) == 1:
        sizes[sizes.index(None)] = remaining_size(shape, list(filter(None, sizes)))
    return sizes


def remaining_size(shape: Sequence[Size], others: Sequence[Size]) -> Size:
    """Return the size that a -1 stands for beside `others`, when a tensor of `shape` is reshaped."""
    rest, divisors = list(shape), []
    for size in others:
        if size in rest:
            rest.remove(size)
        else:
            divisors.append(size)
    return product_of(rest) // product_of(divisors)


def _flatten(op: Operation) -> Sizes:
    return [product_of(op.shape()[: op.axis()]), product_of(op.shape()[op.axis() :])]


def _blocks(op: Operation) -> Sizes:
    block = op.attribute("blocksize", None) or op.attribute("block_size", None)
    batch, *sizes = op.shape()
    channels = sizes.pop(op.channel_axis() - 1)
    grows = op.traits.kind is Kind.DEPTH_TO_SPACE
    result = [batch, *(size * block if grows else size // block for size in sizes)]
    result.insert(op.channel_axis(), channels // block**2 if grows else channels * block**2)
    return result


def _concat(op: Operation) -> Sizes:
    columns = zip(*map(op.shape, op.concatenated()), strict=True)
    joined = op.axis_of(op.axis())
    return [sum(column, ZERO) if axis == joined else simplest(column) for axis, column in enumerate(columns)]


def _stack(op: Operation) -> Sizes:
    shape = [simplest(column) for column in zip(*map(op.shape, range(len(op.inputs))), strict=True)]
    shape.insert(op.axis() % (len(shape) + 1), Size(len(op.inputs)))
    return shape


def _unstack(op: Operation) -> Sequence[Sizes]:
    return [_replaced(op.shape(), op.axis_of(op.axis()))] * len(op.outputs)


def split_sizes(op: Operation) -> Sizes:
    whole, count = op.shape(op.data)[op.axis()], len(op.outputs)
    given = op.values(1, "split") if op.data == 0 else []
    if Size(-1) in given:
        return lengths([(whole - sum(given, ONE)).as_length() if size == Size(-1) else size for size in given])
    if given:
        return lengths(given)
    part = (whole + count - 1) // count if op.attribute("num_outputs", 0) else whole // count
    return [part] * (count - 1) + [whole - part * (count - 1) if op.attribute("num_outputs", 0) else part]


def _split(op: Operation) -> Sequence[Sizes]:
    return [_replaced(op.shape(op.data), op.axis_of(op.axis(), op.data), size) for size in split_sizes(op)]


def _slice(op: Operation) -> Sizes:
    sizes = iter(op.shape())
    result: list[Size | None] = []
    for index in op.indices():
        size = ONE if index is None else next(sizes)
        if not isinstance(index, Size):
            result.append(sliced_length(size, index or Span()))
    return result


def sliced_length(size: Size, span: Span) -> Size | None:
    start, end, step = span.start, span.end, span.step
    if span.is_in_bounds and start is not None and end is not None:
        return end - start
    if step < 0:
        if size.value is not None and all(bound is None or bound.value is not None for bound in (start, end)):
            return Size(len(range(size.value)[span.as_slice()]))
        starts_at_the_back = start is None or start == Size(-1) or is_at_most(size - 1, start)
        is_whole = starts_at_the_back and (end is None or is_at_most(end, -size - 1))
        return (size - step - 1) // -step if is_whole else _length_backwards(size, start or Size(-1), end, -step)
    start, end = start or ZERO, end or size
    if not all(bound.is_never_negative or bound.is_negative for bound in (start, end)):
        return None
    first = start if start.is_never_negative else maximum(size + start, ZERO)
    last = minimum(end, size) if end.is_never_negative else size + end
    return (maximum(last - first, ZERO) + step - 1) // step


def _length_backwards(size: Size, start: Size, end: Size | None, step: int) -> Size | None:
    """Follow a piece from either end, as symmetric padding takes, if the axis is proved to hold it."""
    if start.value is None:
        return None
    if start.value >= 0 and (end is None or is_at_most(end, -size - 1)) and is_at_most(start + 1, size):
        return start // step + 1
    if end is not None and end.value is not None and end.value < start.value < 0 and is_at_most(-end - 1, size):
        return (start - end + step - 1) // step
    return None


def _range(op: Operation) -> Sizes:
    (start,), (limit,), (step,) = op.values(0), op.values(1), op.integers(2)
    distance = limit - start if step > 0 else start - limit
    return [(maximum(distance, ZERO) + abs(step) - 1) // abs(step)]


_FOR_FIRST_RESULT: dict[Kind, Callable[[Operation], Sizes]] = {
    **dict.fromkeys((Kind.SAME_SHAPE, Kind.SOFTMAX, Kind.NORMALISATION, Kind.QUANTIZER), lambda op: op.shape()),
    Kind.ELEMENTWISE: _elementwise,
    Kind.REDUCTION: _reduction,
    Kind.ARG_REDUCTION: _reduction,
    Kind.CONVOLUTION: _sliding_window,
    Kind.POOLING: _sliding_window,
    Kind.GLOBAL_POOLING: lambda op: [size if axis < 2 else ONE for axis, size in enumerate(op.shape())],
    Kind.TRANSPOSED_CONVOLUTION: lambda op: op.transposed_convolution_shape(),
    Kind.MATRIX_PRODUCT: _matrix_product,
    Kind.EINSUM: _einsum,
    Kind.RESIZE: lambda op: op.resized_shape(),
    Kind.TRANSPOSE: lambda op: [op.shape()[axis] for axis in permutation(op)],
    Kind.UNSQUEEZE: _unsqueeze,
    Kind.SQUEEZE: _squeeze,
    Kind.RESHAPE: _reshape,
    Kind.FLATTEN: _flatten,
    Kind.DEPTH_TO_SPACE: _blocks,
    Kind.SPACE_TO_DEPTH: _blocks,
    Kind.CONCAT: _concat,
    Kind.STACK: _stack,
    Kind.SLICE: _slice,
    Kind.GATHER: lambda op: _replaced(op.shape(), op.axis_of(op.axis()), *op.shape(1)),
    Kind.PAD: lambda op: [size + added for size, added in zip(op.shape(), op.pads(), strict=True)],
    Kind.TILE: lambda op: [size * count for size, count in zip(op.shape(), op.values(1), strict=True)],
    Kind.EXPAND: lambda op: op.values(1) if op.type == "BroadcastTo" else broadcast_shapes(op.shape(), op.values(1)),
    Kind.FILL: lambda op: list(op.array(0).ravel()),
    Kind.RANGE: _range,
}
_FOR_EACH_RESULT: dict[Kind, Callable[[Operation], Sequence[Sizes]]] = {
    Kind.TOP_K: _top_k,
    Kind.RECURRENT: _recurrent,
    Kind.SPLIT: _split,
    Kind.UNSTACK: _unstack,
}
