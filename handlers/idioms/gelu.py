"""Exact gelu, which TensorFlow writes as 0.5 * x * erfc(-x / sqrt(2))."""

from __future__ import annotations

import math

from onnx import TensorProto

from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import become
from tf2onnx_ctpad_handlers.matching.products import product
from tf2onnx_ctpad_handlers.state import Conversion

GELU = "CtpadGelu"


def find_gelu(graph: Graph, conversion: Conversion) -> bool:
    nodes = [] if "Erfc" in conversion.ops_of_the_user else [n for n in graph.get_nodes() if n.type == "Erfc"]
    return any([_replace(graph, node) for node in nodes])  # noqa: C419  (every node must be tried)


def _replace(graph: Graph, erfc: Node) -> bool:
    dtype = graph.get_dtype(erfc.output[0])
    if dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):  # onnxruntime has no other Erf
        return False
    tolerance = 1e-6 if dtype == TensorProto.FLOAT else 1e-3
    for depth in (1, 2, 3):  # x may be a product itself
        argument = product(graph, erfc.input[0], depth=depth)
        if len(argument.factors) != 1 or not math.isclose(argument.scale, -math.sqrt(0.5), rel_tol=tolerance):
            continue
        (x,) = argument.factors
        readers = graph.find_output_consumers(erfc.output[0])
        for node in (
            *readers,
            *(later for reader in readers for later in graph.find_output_consumers(reader.output[0])),
        ):
            whole = product(graph, node.output[0], whole=x)
            if node.graph is graph and whole.scale == 0.5 and sorted(whole.factors) == sorted([x, erfc.output[0]]):
                become(graph, node, GELU, [x])
                return True
    return False
