"""`tf.image.crop_and_resize`, as gathers at the positions that TensorFlow computes.

Stock loops over a Resize, which ignores the box when the crop has the image's size. At opset 10 it takes RoiAlign,
which knows no extrapolation value and no nearest pixel.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


@dataclass(frozen=True)
class _Samples:
    """Where each box samples one axis. Each tensor is [boxes, height, 1] or [boxes, 1, width]."""

    pixels: list[str]  # The nearest pixel, or the two on either side.
    fraction: str
    is_inside: str


def crop_and_resize(op: Op) -> None:
    build = op.build
    if build.opset < 9:
        op.refuse("needs opset 9 or later")
    image = op.cast(0, FLOAT)
    rows, columns = _samples(op, 1), _samples(op, 2)
    pixels = build.op("Flatten", image, axis=3)
    first_row = build.op("Mul", build.unsqueeze(op.cast(2, INT64), [1, 2]), build.size(image, 1))

    def along_row(row: str) -> str:
        start = build.op("Mul", build.op("Add", first_row, row), build.size(image, 2))
        values = [build.op("Gather", pixels, build.op("Add", start, column)) for column in columns.pixels]
        return _between(build, values, columns.fraction)

    value = _between(build, list(map(along_row, rows.pixels)), rows.fraction)
    is_inside = build.unsqueeze(build.op("And", rows.is_inside, columns.is_inside), [3])
    op.finish(op.main("Where", is_inside, value, build.number(op.attribute("extrapolation_value", 0.0))))


def _between(build: Builder, values: list[str], fraction: str) -> str:
    if len(values) == 1:
        return values[0]
    return build.op(
        "Add", values[0], build.op("Mul", build.op("Sub", values[1], values[0]), build.unsqueeze(fraction, [3]))
    )


def _samples(op: Op, axis: int) -> _Samples:
    """Compute the positions in TensorFlow's order of operations, since rounding decides if the last one is inside."""
    build = op.build
    zero, one = build.number(0), build.number(1)
    begin, end = (build.slice(op.inputs[1], [index], [index + 1], [1]) for index in (axis - 1, axis + 1))
    last = build.op("Sub", build.cast(build.size(op.inputs[0], axis), FLOAT), one)
    count = build.op("Gather", op.cast(3, INT64), build.number(axis - 1, INT64))
    gaps = build.op("Sub", build.cast(count, FLOAT), one)
    step = build.op("Div", build.op("Mul", build.op("Sub", end, begin), last), build.op("Max", gaps, one))
    spread = build.op(
        "Add", build.op("Mul", begin, last), build.op("Mul", build.cast(build.count_to(count), FLOAT), step)
    )
    middle = build.op("Mul", build.op("Mul", build.op("Add", begin, end), build.number(0.5)), last)
    position = build.unsqueeze(build.op("Where", build.op("Greater", gaps, zero), spread, middle), [3 - axis])
    is_inside = build.op("Not", build.op("Or", build.op("Less", position, zero), build.op("Greater", position, last)))
    position = build.op("Where", is_inside, position, zero)
    below = build.op("Floor", position)
    if op.attribute("method") == "nearest":
        pixels = [build.op("Floor", build.op("Add", position, build.number(0.5)))]
    else:
        pixels = [below, build.op("Ceil", position)]
    return _Samples(list(map(build.as_int64, pixels)), build.op("Sub", position, below), is_inside)
