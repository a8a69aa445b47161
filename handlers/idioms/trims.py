"""A Slice whose sizes are its input's less a constant, as when a model crops the ends of a sequence."""

from __future__ import annotations

from tf2onnx_ctpad.graph.build import TO_THE_END
from tf2onnx_ctpad.symbolic.expressions import Linear
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import become
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

TRIM = "CtpadTrim"


def find_trims(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    nodes = [node for node in graph.get_nodes() if node.type in {"Slice"} - conversion.ops_of_the_user]
    found = [(node, bounds) for node in nodes if not node.need_skip() and (bounds := _bounds(node, sizes))]
    for node, (starts, ends) in found:
        become(graph, node, TRIM, node.input[:1], starts=starts, ends=ends)
    return bool(found)


def _bounds(node: Node, sizes: SymbolicSizes) -> tuple[list[int], list[int]] | None:
    shape, starts, lengths = sizes.shape(node.input[0]), sizes.integers(node.input[1]), sizes.evaluate(node.input[2])
    if (
        not shape
        or not starts
        or lengths is None
        or node.inputs[2].is_const()
        or not len(shape) == len(starts) == lengths.size
    ):
        return None
    ends = []
    for size, start, length in zip(shape, starts, lengths, strict=True):
        surplus = 0 if length.value == -1 else (size - Linear(start) - length).value
        # An input that is just too short makes the length -1, for which TensorFlow takes all that is left.
        if surplus is not None and surplus >= 0 and (surplus <= 1 or length.is_made_of_sizes):
            ends.append(-surplus or TO_THE_END)
        elif length.value is not None:
            ends.append(start + length.value)
        else:
            return None
    return starts, ends
