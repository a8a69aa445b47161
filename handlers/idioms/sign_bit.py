"""Keras 3's signbit, which its argmax and argmin use. It reads a float's bits, and ONNX cannot.

(Bitcast(x, int32) & 0x80000000) < 0  ->  x + 1 / x < 0, in which the reciprocal tells -0 from 0
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.activations import has_sign_bit
from tf2onnx_ctpad_handlers.ops.op import Op


def _pattern(context: Context, less: Node) -> None:
    masked = context.producer(less.input[0], "BitwiseAnd")
    bits = None if masked is None else context.producer(masked.input[0], "Bitcast")
    if bits is None:
        return
    mask, limit = (np.asarray(context.constant(node.input[1])) for node in (masked, less))
    is_sign = np.array_equal(mask, np.iinfo(np.int32).min) and np.array_equal(limit, 0)
    if not is_sign or context.graph.get_dtype(bits.input[0]) != TensorProto.FLOAT:
        raise NearMiss("it does not test the highest bit of a float32")
    context.replace(less, bits.input[:1])


def _emit(op: Op, found: None) -> None:
    op.finish(has_sign_bit(op.build, op.inputs[0], op.build.number(0, op.dtype())))


IDIOM = Idiom("sign bit", ("Less",), _pattern, _emit)
