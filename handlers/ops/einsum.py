"""Einsum. Stock lower-cases its equation, so that `n` and `N` become one axis."""

from __future__ import annotations

import string

from tf2onnx_ctpad_handlers.ops.op import Op


def einsum(op: Op) -> None:
    """Give each capital a lower-case letter that the equation does not use."""
    equation = op.attribute("equation")
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    unused = sorted(set(string.ascii_lowercase) - set(equation))
    if len(capitals) > len(unused):
        op.refuse("names more than 26 axes")
    op.node.set_attr("equation", equation.translate(str.maketrans(dict(zip(capitals, unused, strict=False)))))
    if op.build.opset >= 12:  # Below that the node stays, and stock's optimiser may yet turn it into other ops.
        op.leave_to_stock()
