"""A resize to a whole multiple of the input's size, which needs no arithmetic on shapes."""

from __future__ import annotations

from tf2onnx_ctpad.symbolic.expressions import whole_factor
from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

RESIZES = ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic")
FACTORS = "ctpad_factors"  # the attribute that tells the handler


def prove_resize_factors(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    op_types = set(RESIZES) - conversion.ops_of_the_user
    for node in graph.get_nodes():
        wanted = sizes.evaluate(node.input[1]) if node.type in op_types else None
        if wanted is not None and wanted.shape == (2,):
            factors = [whole_factor(sizes.dimension(node.input[0], axis), size) for axis, size in enumerate(wanted, 1)]
            if all(factors):
                node.set_attr(FACTORS, factors)
    return False
