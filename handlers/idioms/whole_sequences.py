"""A reversal of sequences that all have their axis's whole length.

ReverseSequence(x, Fill(batch, length))  ->  ReverseV2(x)
"""

from __future__ import annotations

import numpy as np

from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom


def has_whole_lengths(context: Context, lengths: str, sequences: str, axis: int) -> bool:
    """Return whether every one of `lengths` is proved to be the size of an axis of `sequences`."""
    size = context.sizes.dimension(sequences, axis)
    if (known := context.constant(lengths)) is not None:
        return bool((known == size.value).all())
    fill = context.producer(lengths, "Fill")
    return fill is not None and context.sizes.scalar(fill.input[1]) == size


def _pattern(context: Context, node: Node) -> None:
    axis = node.get_attr_value("seq_dim")
    if context.graph.opset >= 10 and has_whole_lengths(context, node.input[1], node.input[0], axis):
        context.become(node, "ReverseV2", [node.input[0], graphs.add_constant(node, np.array([axis], np.int32))])


IDIOM = Idiom("a flip", ["ReverseSequence"], _pattern)
