"""A loop whose limit on iterations is also one of its variables. Stock would turn both into int64, in place.

While(counter, limit, ..., limit)  ->  While(counter, copy of limit, ..., limit)
"""

from __future__ import annotations

from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom


def _pattern(context: Context, loop: Node) -> None:
    if loop.inputs[1].is_const() and loop.input.count(loop.input[1]) > 1:
        copy = graphs.add_constant(loop, loop.inputs[1].get_tensor_value(as_list=False))
        context.edit(lambda: context.graph.replace_inputs(loop, [loop.input[0], copy, *loop.input[2:]]))


IDIOM = Idiom("loop limit", ("While", "StatelessWhile"), _pattern)
