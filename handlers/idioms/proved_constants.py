"""Size arithmetic whose result is proved to be constant. TFLite models bring much of it unfolded.

StridedSlice(Shape(x), 3) * 2  ->  16, where x has 8 channels
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto
from tf2onnx import utils

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.shapes.engine import MOST_VALUES
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom

# A resize divides one size by another, as floats.
_ON_FLOATS: dict[str, Callable[..., Array]] = {"Cast": lambda value: value, "RealDiv": np.divide, "Mul": np.multiply}


def _pattern(context: Context, node: Node) -> None:
    if len(node.output) != 1 or not node.input or node.type == "Identity" or node.is_graph_input():
        return
    value = _proved_value(context, node.output[0])
    if value is not None and value.size:
        context.edit(lambda: _fold(node, value))


def _proved_value(context: Context, tensor: str, depth: int = 6) -> Array | None:
    dtype = context.graph.get_dtype(tensor)
    if dtype in (TensorProto.INT32, TensorProto.INT64):
        symbols, numbers = context.sizes.values(tensor), context.sizes.integers(tensor)
        if symbols is None or numbers is None:
            return None
        return np.array(numbers, utils.map_onnx_to_numpy_type(dtype)).reshape(symbols.shape)
    shape = context.graph.get_shape(tensor)
    if dtype != TensorProto.FLOAT or shape is None or -1 in shape or math.prod(shape) > MOST_VALUES or not depth:
        return None
    node = context.producer(tensor, *_ON_FLOATS)
    if node is None:
        return context.constant(tensor)
    operands = [_proved_value(context, name, depth - 1) for name in node.input]
    if any(operand is None for operand in operands):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ON_FLOATS[node.type](*operands), np.float32)


def _fold(node: Node, value: Array) -> None:
    constant = graphs.add_constant(node, value)
    node.graph.replace_all_inputs(node.output[0], constant)
    graphs.become(node, "Identity", [constant])


IDIOM = Idiom("a constant", None, _pattern)
