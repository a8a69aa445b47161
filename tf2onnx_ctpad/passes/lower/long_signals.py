"""Repeating the samples of a signal. Resize places them in float32, which fails after 2^24: six minutes at 48 kHz.

Resize(x, [1, 1, 2])  ->  Reshape(Concat(Unsqueeze(x), Unsqueeze(x)), [0, 0, -1])
"""

from __future__ import annotations

from tf2onnx_ctpad.ir.operands import repetitions
from tf2onnx_ctpad.ir.scope import Scope

_EXACT = 1 << 24
_MOST_COPIES = 32  # Concat is the fastest on the CPU, but has an input for each copy.


def repeat_exactly(root: Scope) -> None:
    """An image's axis never gets that long, so this takes only a tensor with one long axis behind its batch."""
    for scope, node in root.walk():
        factors = repetitions(scope, node)
        shape = scope.shape(node.input[0]) if factors else None
        if not factors or not shape or sum(factor > 1 for factor in factors) != 1:
            continue
        axis = factors.index(max(factors))
        if (shape[axis] or _EXACT) * factors[axis] <= _EXACT or None in (*shape[1:axis], *shape[axis + 1 :]):
            continue
        build = scope.builder(f"{scope.name_of(node)}/lowered")
        column = build.unsqueeze(node.input[0], [axis + 1])
        if factors[axis] <= _MOST_COPIES:
            copies = build.op("Concat", *[column] * factors[axis], axis=axis + 1)
        else:
            copies = build.op(
                "Tile", column, build.integers([1] * (axis + 1) + factors[axis:][:1] + factors[axis + 1 :])
            )
        build.reshape(copies, [0] * axis + [-1, *filter(None, shape[axis + 1 :])])
        scope.replace(node, build.finish(node.output[0]))
