"""Padding or cutting a batch to one length by way of a ragged tensor, as audio front ends do.

RaggedTensor.from_tensor(x).to_tensor(shape=[None, length])  ->  Pad(x[:, :length])
"""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size
from tf2onnx_ctpad.shapes.operation import Operation, Sizes
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.op import Op


@dataclass(frozen=True)
class _Rows:
    length: int
    rank: int


def _pattern(context: Context, node: Node) -> None:
    if list(node.get_attr_value("row_partition_types")) != [b"ROW_SPLITS"] or context.graph.opset < 11:
        return
    wanted, values, default, splits = node.input
    flat = context.shape(values)
    for source in context.before_reshaping(values):
        shape = context.sizes.shape(source) or []
        if len(shape) == len(flat) + 1 and shape[2:] == flat[1:] and _are_uniform(context, splits, *shape[:2]):
            break
    else:
        raise NearMiss("its rows are not proved to be those of a plain tensor")
    rows, length, *rest = context.sizes.integers(wanted) or [0, 0]
    others = zip([rows, *rest], [shape[0], *shape[2:]], strict=False)
    if length < 1 or any(size != -1 and Size(size) != own for size, own in others) or context.shape(default):
        raise NearMiss("it changes more than the rows' length, or fills them with more than one value")
    context.replace(node, [source, default], _Rows(length, len(shape)))


def _are_uniform(context: Context, splits: str, count: Size, length: Size) -> bool:
    """Return whether `splits` is `range(count + 1) * length`."""
    if (known := context.constant(splits)) is not None:
        return (
            list(map(Size, known.tolist())) == [length * row for row in range((count.value or 0) + 1)]
            and not count.terms
        )
    product = context.producer(splits, "Mul")
    if product is None:
        return False
    for steps, factor in (product.input, product.input[::-1]):
        if (counting := context.producer(steps, "Range")) is not None:
            return list(map(context.sizes.scalar, [*counting.input, factor])) == [ZERO, count + 1, ONE, length]
    return False


def _emit(op: Op, rows: _Rows) -> None:
    build = op.build
    cut = build.slice(op.inputs[0], [0], [rows.length], [1])
    missing = build.op("Sub", build.integers([rows.length]), build.slice(build.op("Shape", cut), [1], [2], [0]))
    pads = build.op("Mul", missing, build.integers(index == rows.rank + 1 for index in range(2 * rows.rank)))
    op.finish(op.main("Pad", cut, pads, op.inputs[1]))


def _shape(op: Operation, rows: _Rows) -> Sizes:
    count, _, *rest = op.shape()
    return [count, Size(rows.length), *rest]


IDIOM = Idiom("padding of equal rows", ["RaggedTensorToTensor"], _pattern, _emit, _shape)
