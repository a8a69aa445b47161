"""The order in which a loop fills a TensorArray. Stock stacks the values as they come, whatever their indices.

written at size - 1 - i  ->  ReverseV2(TensorListStack(...))
written at 0, of size 1  ->  TensorListStack(...)[-1:]
"""

from __future__ import annotations

import functools

import numpy as np
from tf2onnx import tf_loader

from tf2onnx_ctpad.errors import warn
from tf2onnx_ctpad.symbolic.expressions import ONE, ZERO, Size
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom
from tf2onnx_ctpad_handlers.matching.sizes import GraphSizes


def _pattern(context: Context, loop: Node) -> None:
    body = tf_loader.find_function(loop.get_attr_str("body"))
    for write in (node for node in body.get_nodes() if node.type == "TensorListSetItem"):
        position = body.input_names.index(write.input[0]) if write.input[0] in body.input_names else None
        reserve = None if position is None else context.producer(loop.input[position], "TensorListReserve")
        progress = _progress(context, loop, body, write.input[1])
        if position is None or reserve is None or progress in (None, (ZERO, 1)):
            continue
        size = context.sizes.scalar(reserve.input[1]) or ZERO
        is_backwards = progress == (size - 1, -1)
        if not is_backwards and (progress != (ZERO, 0) or size != ONE):
            warn(
                f"the loop {loop.name!r} does not write its TensorArray from one end to the other. The ONNX model "
                "stacks the values in the order in which they are written, and so differs from TensorFlow"
            )
            continue
        for stack in context.graph.find_output_consumers(loop.output[position]):
            if stack.type == "TensorListStack":
                context.edit(functools.partial(_reorder, stack, is_backwards))


def _progress(context: Context, loop: Node, body: Graph, index: str) -> tuple[Size, int] | None:
    """Return an index's first value and its step, if it is a sum of counters and of values that stay the same."""
    sizes = GraphSizes(body, {})
    value = sizes.scalar(index)
    if value is None:
        return None
    first, step, rest = Size(value.constant), 0, value - value.constant
    for given, current, following in zip(loop.input, body.input_names, body.outputs, strict=False):
        variable = sizes.scalar(current)
        count = dict(value.terms).get(variable.terms[0][0], 0) if variable and variable.terms else 0
        if variable and count:
            start, after = context.sizes.scalar(given), sizes.scalar(following)
            if start is None or after is None or (after - variable).terms:
                return None
            first, step, rest = (
                first + start * count,
                step + (after - variable).constant * count,
                rest - variable * count,
            )
    return (first, step) if rest == ZERO and first.is_from_shapes else None


def _reorder(stack: Node, flips: bool) -> None:
    graph, (result,) = stack.graph, stack.output
    numbers = [[0]] if flips else [[-1], [0], [1]]
    operands = [graphs.add_constant(stack, np.array(item, np.int32)) for item in numbers]
    op_type, attributes = ("ReverseV2", {}) if flips else ("StridedSlice", {"end_mask": 1})
    types = {"shapes": stack.output_shapes, "dtypes": stack.output_dtypes}
    graph.insert_node_on_output(
        graph.make_node(op_type, [result, *operands], attributes, skip_conversion=False, **types), result
    )
    if shape := graph.get_shape(result):
        graph.set_shape(result, [-1, *shape[1:]])


IDIOM = Idiom("the order of a list", ("While", "StatelessWhile"), _pattern)
