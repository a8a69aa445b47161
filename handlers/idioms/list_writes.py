"""A TensorArray that a loop writes. Stock stacks the values as they come, whatever their indices and their number.

written at i, to the end      ->  the stacked values
written at i, but maybe less  ->  those, and zeros up to its size
written at size - 1 - i       ->  the same, reversed
written at 0, of size 1       ->  the last value
anything else                 ->  a tensor that the loop carries, and scatters into
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnx import TensorProto
from tf2onnx import tf_loader

from tf2onnx_ctpad.ir.build import TO_THE_END
from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, is_at_most
from tf2onnx_ctpad.shapes.operation import Operation, Sizes, Unproved
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.idioms.carried_lists import carry
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom
from tf2onnx_ctpad_handlers.matching.sizes import GraphSizes
from tf2onnx_ctpad_handlers.ops.op import Op


@dataclass(frozen=True)
class _Stacking:
    takes_the_last: bool
    pads: bool
    flips: bool


def _pattern(context: Context, loop: Node) -> None:
    body = tf_loader.find_function(loop.get_attr_str("body"))
    for position, name in enumerate(body.input_names):
        chain = _list_chain(body, name)
        writes = [node for node in chain if node.type == "TensorListSetItem"]
        first = loop.input[position]
        earlier: list[Node] = []
        while write := context.producer(first, "TensorListSetItem"):
            first, earlier = write.input[0], [*earlier, write]
        source = context.producer(first, "TensorListReserve", "TensorListFromTensor")
        if not writes or source is None or any(node.inputs[2].type == "RaggedTensorToVariant" for node in writes):
            continue  # Stock refuses such a list, or takes it as a sequence.
        readers = _final_readers(context, loop.output[position])
        is_empty = source.type == "TensorListReserve" and not earlier
        is_plain = len(writes) == 1 and is_empty and _is_only_written(body, name, chain)
        stacking = _stacking(context, loop, body, source, writes[0], readers) if is_plain else None
        if stacking == _Stacking(False, False, False):
            continue
        if stacking and all(node.type == "TensorListStack" for node in readers):
            for stack in readers:
                context.replace(stack, [stack.input[0], source.input[1]], stacking)
        else:
            context.edit(functools.partial(carry, loop, position, source, earlier, chain))


def _list_chain(body: Graph, name: str) -> list[Node]:
    """Return the nodes of the body that pass this list on."""
    readers = [node for node in body.find_output_consumers(name) if node.graph is body and node.input[0] == name]
    passing = [node for node in readers if node.type in ("Identity", "TensorListSetItem")]
    return [item for node in passing for item in (node, *_list_chain(body, node.output[0]))]


def _is_only_written(body: Graph, name: str, chain: list[Node]) -> bool:
    names = [name, *(node.output[0] for node in chain)]
    return not set(names) & set(body.ta_reads)


def _final_readers(context: Context, name: str) -> list[Node]:
    readers = context.graph.find_output_consumers(name)
    return [
        item
        for node in readers
        for item in (_final_readers(context, node.output[0]) if node.type == "Identity" else [node])
    ]


def _stacking(
    context: Context, loop: Node, body: Graph, reserve: Node, write: Node, readers: list[Node]
) -> _Stacking | None:
    size = context.sizes.scalar(reserve.input[1])
    sizes = GraphSizes(body, {})
    progress = _progress(context, loop, body, sizes, sizes.scalar(write.input[1]))
    if (
        size is None
        or progress not in ((ZERO, 1), (size - 1, -1), (ZERO, 0))
        or (progress == (ZERO, 0) and size != ONE)
    ):
        return None
    takes_the_last = progress == (ZERO, 0)
    # Taking an item of an empty stack fails, as the last output of a recurrent layer does on an empty sequence.
    is_indexed = takes_the_last and all(_is_indexed(context, node) for node in readers)
    return _Stacking(takes_the_last, not is_indexed and not _runs_at_least(context, loop, body, size), progress[1] < 0)


def _is_indexed(context: Context, stack: Node) -> bool:
    readers = _final_readers(context, stack.output[0])
    return all(node.type == "StridedSlice" and node.get_attr_value("shrink_axis_mask", 0) & 1 for node in readers)


def _runs_at_least(context: Context, loop: Node, body: Graph, count: Size) -> bool:
    """Return whether the loop's condition only compares counters with limits that leave room for `count` steps."""
    condition = tf_loader.find_function(loop.get_attr_str("cond"))
    sizes = GraphSizes(condition, {})

    def before_casts(name: str) -> str:
        while (node := condition.get_node_by_output(name)).type in ("Identity", "Cast"):
            name = node.input[0]
        return name

    def holds(name: str) -> bool:
        node = condition.get_node_by_output(before_casts(name))
        if node.type == "And":
            return all(map(holds, node.input))
        if node.type != "Less":
            return False
        counter, limit = (sizes.scalar(before_casts(operand)) for operand in node.input)
        room = _progress(context, loop, body, sizes, limit - counter) if counter and limit else None
        return room is not None and room[1] == -1 and is_at_most(count, room[0])

    return count == ZERO or holds(condition.outputs[0])


def _progress(
    context: Context, loop: Node, body: Graph, sizes: GraphSizes, value: Size | None
) -> tuple[Size, int] | None:
    """Return the first value and the step of a sum of counters and of values that stay the same.

    `value` is in the symbols of `sizes`, which are those of the body or of the condition.
    """
    if value is None:
        return None
    in_body = GraphSizes(body, {})
    first, step, rest = Size(value.constant), 0, value - value.constant
    for given, own, current, following in zip(
        loop.input, sizes.graph.input_names, body.input_names, body.outputs, strict=False
    ):
        variable = sizes.scalar(own)
        count = dict(value.terms).get(variable.terms[0][0], 0) if variable and variable.terms else 0
        if variable and count:
            start, before, after = context.sizes.scalar(given), in_body.scalar(current), in_body.scalar(following)
            if start is None or before is None or after is None or (after - before).terms:
                return None
            first += start * count
            step += (after - before).constant * count
            rest -= variable * count
    return (first, step) if rest == ZERO else None


def _emit(op: Op, stacking: _Stacking) -> None:
    build, value = op.build, op.inputs[0]
    if stacking.takes_the_last:
        value = build.slice(value, [-1], [TO_THE_END], [0])
    size = build.reshape(op.cast(1, TensorProto.INT64), [1])
    if stacking.pads:
        shape = build.op("Shape", value)
        missing = build.op("Sub", size, build.slice(shape, [0], [1], [0]))
        missing = build.op("Mul", missing, build.as_int64(build.op("Greater", missing, build.integers([0]))))
        rest = build.op("Concat", missing, build.slice(shape, [1], [TO_THE_END], [0]), axis=0)
        value = build.op("Concat", value, build.op("Expand", build.number(0, op.result_dtype), rest), axis=0)
    if stacking.flips and build.opset >= 10:
        value = build.flip(value, [0])
    elif stacking.flips:
        last = build.op("Sub", size, build.integers([1]))
        value = build.op("Gather", value, build.op("Sub", last, build.count_to(build.squeeze(size, [0]))))
    op.finish(value)


def _shape(op: Operation, stacking: _Stacking) -> Sizes:
    raise Unproved  # TensorFlow's own shape holds.


IDIOM = Idiom("the order of a list", ("While", "StatelessWhile"), _pattern, _emit, _shape)
