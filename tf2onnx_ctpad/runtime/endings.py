"""What the last ops before an output show about its meaning. One walk serves ONNX, TensorFlow and TFLite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tf2onnx_ctpad.ir.nodes import Shape

_DEEPEST = 40


def _names(text: str) -> frozenset[str]:
    return frozenset(text.lower().split())


# Each engine's name for an op, in lower case and without underscores.
_DECIDING = _names(
    "ArgMax ArgMin Greater Less GreaterOrEqual GreaterEqual LessOrEqual LessEqual Equal NotEqual And Or Not Xor "
    "LogicalAnd LogicalOr LogicalNot"
)
_SCORING = _names("Softmax LogSoftmax Hardmax")
_SIGMOIDS = _names("Sigmoid Logistic HardSigmoid")
_JOINING = _names("Concat ConcatV2 Concatenation")
_RESHAPING = _names("Reshape Flatten Squeeze Unsqueeze ExpandDims")
_KEEPING = _RESHAPING | _names(  # What these give means what their input does.
    "Identity StopGradient EnsureShape Cast Round Transpose Slice StridedSlice Gather GatherV2 Split SplitV Unpack Pad "
    "PadV2 MirrorPad DepthToSpace Resize Upsample ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor "
    "QuantizeLinear DequantizeLinear Quantize Dequantize FakeQuantWithMinMaxVars FakeQuantWithMinMaxArgs"
)
_CLIPPING = _names("Clip ClipByValue Relu Relu6 Min Max Minimum Maximum")


@dataclass(frozen=True)
class Step:
    """One op, as an engine describes it."""

    op: str
    inputs: Sequence[str]  # Constants are left out.
    shape: Shape | None  # of its result
    axis: int | None = None  # The channels of a layer, or the axis of a Softmax.
    perm: Sequence[int] | None = None
    affine: tuple[float, float] | None = None  # The factor and the offset, if that is all that it applies.


@dataclass(frozen=True)
class Ending:
    # It is "labels", "scores" (all of a Softmax), "shares" (some of its classes), "probabilities", "bounded" (which
    # ends a generator, and no classifier), "mixed" for several heads in one tensor, or "" if nothing is known.
    kind: str = ""
    axis: int | None = None  # of the channels, counted from the front
    channels: int | None = None
    bounds: tuple[float, float] | None = None
    quantization: tuple[float, float] | None = None  # The scale and the zero point of an output of integers.


def ending_of(output: str, step_of: Callable[[str], Step | None]) -> Ending:
    @functools.cache
    def at(name: str, depth: int) -> Ending:
        step = step_of(name) if depth else None
        return (
            Ending() if step is None else _after(step, lambda: [at(item, depth - 1) for item in step.inputs], step_of)
        )

    return at(output, _DEEPEST)


def _after(step: Step, inputs: Callable[[], list[Ending]], step_of: Callable[[str], Step | None]) -> Ending:
    op = step.op.lower().replace("_", "")
    if op in _DECIDING:
        return Ending("labels")
    if step.axis is not None:
        axis = step.axis % len(step.shape) if step.shape else step.axis
        kind, bounds = ("scores", None if op == "logsoftmax" else (0, 1)) if op in _SCORING else ("", None)
        return Ending(kind, axis, step.shape[axis] if step.shape else None, bounds)
    parts = inputs()
    if not parts:
        return Ending()
    index = next((index for index, part in enumerate(parts) if part.channels or part.axis is not None), 0)
    before, earlier = parts[index], step_of(step.inputs[index])
    layout = _layout(op, step, before, earlier.shape if earlier else None)
    if op in _SIGMOIDS:
        return replace(layout, kind="probabilities", bounds=(0, 1))
    if op == "tanh":
        return replace(layout, kind="bounded", bounds=(-1, 1))
    if op in _JOINING:
        is_alike = len({(part.kind, part.bounds) for part in parts}) == 1 and before.kind not in ("scores", "shares")
        return replace(layout, kind=before.kind, bounds=before.bounds) if is_alike else replace(layout, kind="mixed")
    if op in _KEEPING:
        before = parts[0]
        keeps_classes = layout.axis is not None and before.channels is not None and layout.channels == before.channels
        is_cut = before.kind == "scores" and not keeps_classes and op not in ("identity", "cast", "transpose")
        return replace(layout, kind="shares" if is_cut else before.kind, bounds=before.bounds)
    if step.affine and (step.affine[0] > 0 or before.kind not in ("scores", "shares")):
        low, high = sorted(step.affine[0] * limit + step.affine[1] for limit in before.bounds or (0, 0))
        return replace(layout, kind=before.kind, bounds=before.bounds and (low, high))
    return replace(layout, kind="bounded") if op in _CLIPPING else layout


def _layout(op: str, step: Step, before: Ending, shape_before: Shape | None) -> Ending:
    """Follow the channels through an op that has none of its own."""
    shape, axis = step.shape, before.axis
    if op == "transpose":
        moved = list(step.perm).index(axis % len(step.perm)) if step.perm and axis is not None else None
        return Ending(axis=moved, channels=before.channels)
    if shape is None:
        return Ending(channels=before.channels if op in _RESHAPING else None)
    if axis is not None and shape_before is not None and len(shape) == len(shape_before) and op not in _RESHAPING:
        return Ending(axis=axis, channels=shape[axis])
    was_last = axis is not None and shape_before is not None and axis == len(shape_before) - 1
    axis = len(shape) - 1 if was_last else 1 if axis == 1 else None
    if axis is not None and 0 <= axis < len(shape) and before.channels and shape[axis] == before.channels:
        return Ending(axis=axis, channels=before.channels)
    # An op that leaves out an axis and keeps the others has picked one channel, or reduced them all.
    has_lost_them = was_last and op not in _RESHAPING and shape == (shape_before or ())[:-1]
    return Ending(channels=1 if has_lost_them else before.channels)


def affine(op: str, constant: float, is_first: bool) -> tuple[float, float] | None:
    """Return the factor and the offset that an op applies with a scalar `constant`, which may be its first operand."""
    op = op.lower()
    if op == "sub":
        return (-1, constant) if is_first else (1, -constant)
    if op in ("div", "realdiv") and constant and not is_first:
        return 1 / constant, 0
    return {"mul": (constant, 0), "add": (1, constant), "addv2": (1, constant)}.get(op)
