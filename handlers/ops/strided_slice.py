"""A StridedSlice with computed bounds. Stock spells its masks out as a dozen nodes that run in every call.

x[:, start : end, i]  ->  Squeeze(Slice(Slice(x, start, end), i))
"""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.ir.build import TO_THE_END
from tf2onnx_ctpad.shapes.expressions import UNLIMITED
from tf2onnx_ctpad_handlers.ops.op import Op

_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def strided_slice(op: Op) -> None:
    build, shape, steps = op.build, op.shape(), op.constant(3)
    is_constant = op.constant(1) is not None and op.constant(2) is not None
    if is_constant or shape is None or steps is None or (steps < 0).any() or build.opset < 10:
        op.leave_to_stock()
        return
    flags = [{name for name in _MASKS if op.attribute(f"{name}_mask", 0) >> index & 1} for index in range(len(steps))]
    skipped = len(shape) - sum(not item & {"ellipsis", "new_axis"} for item in flags)
    spans: dict[int, int] = {}  # These two give the position of each axis among the bounds.
    picks: dict[int, int] = {}
    added: list[int] = []
    axis = 0
    for index, item in enumerate(flags):
        if "ellipsis" in item:
            axis += skipped
        elif "new_axis" in item:
            added.append(axis - len(picks) + len(added))
        else:
            if "shrink_axis" in item:
                picks[axis] = index
            elif not item >= {"begin", "end"} or steps[index] != 1:
                spans[axis] = index
            axis += 1

    def bounds(operand: int, positions: list[int], mask: str = "", default: int = 0) -> str:
        """Return some of the begins or ends, with `default` for each one that is masked."""
        is_masked = [mask in flags[index] for index in positions]
        if all(is_masked):
            return build.integers([default] * len(positions))
        values = op.cast(operand, TensorProto.INT64)
        if any(is_masked):
            values = build.op("Concat", values, build.integers([default]), axis=0)
        indices = [len(steps) if masked else index for index, masked in zip(positions, is_masked, strict=True)]
        return (
            values
            if indices == list(range(len(steps))) and not any(is_masked)
            else build.op("Gather", values, build.integers(indices))
        )

    value = op.inputs[0]
    if spans:
        positions = list(spans.values())
        limits = bounds(1, positions, "begin"), bounds(2, positions, "end", TO_THE_END)
        value = build.op("Slice", value, *limits, build.integers(spans), build.integers(steps[positions]))
    if picks:  # One long step takes a single element, also the last one, whose end would be 0.
        rest = [TO_THE_END] * len(picks), list(picks), [UNLIMITED] * len(picks)
        value = build.op("Slice", value, bounds(1, list(picks.values())), *map(build.integers, rest))
    op.finish(build.unsqueeze(build.squeeze(value, list(picks)), added))
