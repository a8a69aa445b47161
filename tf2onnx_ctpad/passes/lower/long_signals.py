"""Repeating the samples of a signal. Resize places them in float32, which fails after 2^24: six minutes at 48 kHz.

Resize(x, [1, 1, 2])  ->  Reshape(Concat(Unsqueeze(x), Unsqueeze(x)), [0, 0, -1])
"""

from __future__ import annotations

from tf2onnx_ctpad.ir.operands import repetitions
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.values import Node, Value

_EXACT = 1 << 24
_MOST_COPIES = 32  # Concat is the fastest on the CPU, but has an input for each copy.


@rule(P["Resize", "Upsample"]("x"))
def repeat_exactly(op: Ops, node: Node, x: Value) -> str | None:
    """An image's axis never gets that long, so this takes only a tensor with one long axis behind its batch."""
    factors = repetitions(node.scope, node.proto) or []
    if sum(factor > 1 for factor in factors) != 1 or not x.rank:
        return None
    count, sizes = max(factors), [x.size(axis) or 0 for axis in range(x.rank)]
    axis = factors.index(count)
    if (sizes[axis] or _EXACT) * count <= _EXACT or 0 in (*sizes[1:axis], *sizes[axis + 1 :]):
        return None
    column = op.unsqueeze(x, [axis + 1])
    if count <= _MOST_COPIES:
        copies = op.Concat(*[column] * count, axis=axis + 1)
    else:
        copies = op.Tile(column, op.integers([1] * (axis + 1) + factors[axis:]))
    return op.reshape(copies, [0] * axis + [-1, *sizes[axis + 1 :]])
