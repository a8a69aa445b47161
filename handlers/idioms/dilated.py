"""Dilated convolutions, which TensorFlow writes as SpaceToBatchND, a plain VALID convolution and BatchToSpaceND."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.conv_transpose.geometry import Window, Windows, flat
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import bypass, producer, sole_consumer
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


@dataclass(frozen=True)
class Dilation:
    rates: list[int]
    pads: Windows  # what SpaceToBatchND adds, less what BatchToSpaceND takes off again


def dilation_between(spread: Node, gather: Node, sizes: SymbolicSizes) -> Dilation | None:
    """Both pad by an amount that depends on the input's size, and it must be proved to cancel."""
    block, padding, block_again, crops = (sizes.evaluate(name) for name in (*spread.input[1:], *gather.input[1:]))
    if block is None or padding is None or block_again is None or crops is None or list(block) != list(block_again):
        return None
    rates = [item.value for item in block]
    pads = [item.value for item in (padding - crops).ravel()]
    if None in rates or None in pads:
        return None
    return Dilation(rates, tuple(map(Window, pads[::2], pads[1::2])))


def collapse_dilations(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    op_types = set(_CONVOLUTIONS) - conversion.ops_of_the_user
    return any([_collapse(graph, node, sizes) for node in list(graph.get_nodes()) if node.type in op_types])  # noqa: C419


def _collapse(graph: Graph, convolution: Node, sizes: SymbolicSizes) -> bool:
    settings = [*(convolution.get_attr_value("strides") or ()), *(convolution.get_attr_value("dilations") or ())]
    if convolution.get_attr_value("padding") != b"VALID" or set(settings) != {1}:
        return False
    rank = 5 if convolution.type == "Conv3D" else 4
    spatial = list(range(2, rank) if convolution.data_format.startswith("NC") else range(1, rank - 1))
    chain = _chain(graph, convolution, sizes)
    if chain is None:
        return False
    nodes, axes = chain
    spread = producer(graph, nodes[0].input[0])
    gather = sole_consumer(graph, nodes[-1], "BatchToSpaceND")
    if gather is None or spread is None or spread.type != "SpaceToBatchND":
        return False
    found = dilation_between(spread, gather, sizes)
    if found is None or min(flat(found.pads)) < 0:
        return False
    dilations = [1] * rank
    pads = [0] * 2 * rank
    for axis, rate, window in zip(axes[1:], found.rates, found.pads, strict=False):
        if axis not in spatial and (rate, window) != (1, Window()):
            return False
        dilations[axis] = rate
        pads[2 * axis : 2 * axis + 2] = window.begin, window.end

    convolution.set_attr("dilations", dilations)
    convolution.set_attr("padding", "EXPLICIT")
    convolution.set_attr("explicit_paddings", pads)
    graph.replace_input(nodes[0], nodes[0].input[0], spread.input[0], 0)
    bypass(graph, gather, nodes[-1].output[0])
    graph.set_shape(nodes[-1].output[0], graph.get_shape(gather.output[0]))
    if len(nodes) > 1:
        for node, outside in ((nodes[0], spread.input[0]), (convolution, gather.output[0])):
            known = dict(zip(axes, graph.get_shape(outside) or [-1] * len(axes), strict=True))
            graph.set_shape(node.output[0], [known.get(axis, 1 if node is nodes[0] else -1) for axis in range(rank)])
    return True


def _chain(graph: Graph, convolution: Node, sizes: SymbolicSizes) -> tuple[list[Node], list[int]] | None:
    """The nodes that work on the spread tensor, and which of the convolution's axes that tensor has.

    A 1D convolution is a 2D one between the adding and the removing of an axis.
    """
    before = producer(graph, convolution.input[0])
    if before is None or before.type != "ExpandDims":
        return [convolution], list(range(5 if convolution.type == "Conv3D" else 4))
    after = sole_consumer(graph, convolution, "Squeeze")
    added = sizes.integers(before.input[1])
    if after is None or added is None or sole_consumer(graph, before, convolution.type) is not convolution:
        return None
    removed = [axis % 4 for axis in after.get_attr_value("squeeze_dims", [])]
    if convolution.type == "Conv3D" or removed != [added[0] % 4]:
        return None
    return ([before, convolution, after], [axis for axis in range(4) if axis != added[0] % 4]) if added[0] % 4 else None
