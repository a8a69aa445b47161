"""A Slice whose lengths are its input's sizes less a constant, as when a model crops both ends of a sequence.

tf.slice(x, [0, 1], [n, length - 2])  ->  x[:, 1:-1]
"""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.ir.build import TO_THE_END
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.operation import Operation, Sizes, Span
from tf2onnx_ctpad.shapes.shape_rules import sliced_length
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.op import Op


@dataclass(frozen=True)
class _Bounds:
    start: int
    end: int  # A negative end counts from the back.


def _pattern(context: Context, node: Node) -> None:
    shape = context.shape(node.input[0])
    starts, lengths = context.sizes.integers(node.input[1]), context.sizes.values(node.input[2])
    if not starts or lengths is None or node.inputs[2].is_const() or not len(shape) == len(starts) == lengths.size:
        return
    context.replace(node, node.input[:1], list(map(_bounds, shape, starts, lengths)))


def _bounds(size: Size, start: int, length: Size) -> _Bounds:
    surplus = 0 if length.value == -1 else (size - start - length).value
    # An input that is just too short makes the length -1, for which TensorFlow takes all that is left.
    if surplus is not None and surplus >= 0 and (surplus <= 1 or length.is_never_negative):
        return _Bounds(start, -surplus or TO_THE_END)
    if length.value is None:
        raise NearMiss(f"no constant bounds take {length} elements from {size} at every size")
    return _Bounds(start, start + length.value)


def _emit(op: Op, bounds: list[_Bounds]) -> None:
    changed = {axis: item for axis, item in enumerate(bounds) if item != _Bounds(0, TO_THE_END)}
    starts, ends = [item.start for item in changed.values()], [item.end for item in changed.values()]
    op.finish(op.build.slice(op.inputs[0], starts, ends, list(changed)) if changed else op.inputs[0])


def _shape(op: Operation, bounds: list[_Bounds]) -> Sizes:
    spans = [Span(Size(item.start), Size(item.end)) for item in bounds]
    return list(map(sliced_length, op.shape(), spans))


IDIOM = Idiom("constant slice", ("Slice",), _pattern, _emit, _shape)
