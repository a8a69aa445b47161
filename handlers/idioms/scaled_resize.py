"""A resize to a whole multiple of its input's size, which then needs no size arithmetic.

Resize(x, size=Shape(x)[1:3] * 2)  ->  Resize(x, scales=[2, 2])
"""

from __future__ import annotations

from tf2onnx_ctpad.shapes.expressions import whole_factor
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.ops.resize import FACTORS


def _pattern(context: Context, resize: Node) -> None:
    wanted = context.sizes.values(resize.input[1])
    if wanted is None or wanted.shape != (2,):
        return
    sizes = [context.sizes.dimension(resize.input[0], axis) for axis in (1, 2)]
    factors = list(map(whole_factor, sizes, wanted))
    if all(factors):
        resize.set_attr(FACTORS, factors)  # The op's handler decides whether ONNX's Resize gives the same pixels.
    elif any(size.value is None for size in wanted):
        raise NearMiss(f"its size {' by '.join(map(str, wanted))} is no multiple of {' by '.join(map(str, sizes))}")


IDIOM = Idiom("a resize by a whole factor", ("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"), _pattern)
