"""Einsum. Stock lower-cases its equation, so that `n` and `N` become one axis."""

from __future__ import annotations

import string

from tf2onnx_ctpad_handlers.ops.op import Op


def einsum(op: Op) -> None:
    """Give each capital a lower-case letter that the equation does not use."""
    equation = op.attribute("equation")
    before, _, after = equation.partition("->")
    if before.isalpha() and sorted(before) == sorted(set(before)) == sorted(after):  # It needs no Einsum or opset 12.
        op.finish(op.main("Transpose", op.inputs[0], perm=list(map(before.index, after))))
        return
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    unused = sorted(set(string.ascii_lowercase) - set(equation))
    if len(capitals) > len(unused):
        op.refuse("names more than 26 axes")
    op.node.set_attr("equation", equation.translate(str.maketrans(dict(zip(capitals, unused, strict=False)))))
    op.leave_to_stock()
