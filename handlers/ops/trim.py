"""The Slice with constant bounds that the pattern has found."""

from __future__ import annotations

from tf2onnx_ctpad.graph.build import TO_THE_END
from tf2onnx_ctpad_handlers.ops.op import Op


def trim(op: Op) -> None:
    starts, ends = op.attribute("starts"), op.attribute("ends")
    axes = [axis for axis, bounds in enumerate(zip(starts, ends, strict=True)) if bounds != (0, TO_THE_END)]
    value = op.inputs[0]
    op.finish(op.build.slice(value, [starts[a] for a in axes], [ends[a] for a in axes], axes) if axes else value)
