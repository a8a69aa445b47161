"""Keras 3's signbit, which its argmax and argmin use. It reads a float's bits, and ONNX cannot."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.editing import become, constant, producer
from tf2onnx_ctpad_handlers.state import Conversion

SIGN_BIT = "CtpadSignBit"


def find_sign_bits(graph: Graph, conversion: Conversion) -> bool:
    changed = False
    for node in graph.get_nodes() if "Bitcast" not in conversion.ops_of_the_user else ():
        masked = producer(graph, node.input[0]) if node.type == "Less" else None
        if masked is None or masked.type != "BitwiseAnd":
            continue
        bits = producer(graph, masked.input[0])
        mask, limit = constant(graph, masked.input[1]), constant(graph, node.input[1])
        is_sign = np.array_equal(np.asarray(mask), np.iinfo(np.int32).min) and np.array_equal(np.asarray(limit), 0)
        if is_sign and bits.type == "Bitcast" and graph.get_dtype(bits.input[0]) == TensorProto.FLOAT:
            become(graph, node, SIGN_BIT, bits.input[:1])
            changed = True
    return changed
