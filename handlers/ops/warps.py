"""Projective and affine warps, as GridSample.

An output pixel (x, y) is read from ((a0 x + a1 y + a2) / k, (b0 x + b1 y + b2) / k), where k = c0 x + c1 y + 1. Every
tensor that this needs is made by an op that takes its sizes from the host, so nothing is copied to the GPU.
"""

from __future__ import annotations

import re

import numpy as np
from onnx import TensorProto, numpy_helper

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op

_AUGMENTATION = (
    "An augmentation layer was saved switched on. Export a function that calls the model with training=False"
)


def projective_transform(op: Op) -> None:
    build = op.build
    is_augmentation = re.search(r"(^|/)random_[a-z]+[a-z_\d]*/", op.node.name)
    if build.opset < 16:
        op.refuse("needs GridSample, and so opset 16 or later" + f". {_AUGMENTATION}" * bool(is_augmentation))
    is_nearest, fill_mode = op.attribute("interpolation") == "NEAREST", op.attribute("fill_mode", "CONSTANT")
    if op.dtype() == TensorProto.DOUBLE and not is_nearest:
        op.refuse("is in float64, and GridSample computes in float32. Cast the image")
    image = op.cast(0, TensorProto.FLOAT)
    sizes = _width_and_height(op)
    points, is_at_infinity = _source_points(op)
    if fill_mode != "CONSTANT":
        points = _moved_inside(build, points, sizes, fill_mode)
    if is_at_infinity:  # TensorFlow gives such a pixel the fill value in any mode. Others may be too far for an int32.
        outside = build.number(-2)
        points = build.op("Min", build.op("Max", points, outside), build.op("Sub", sizes, outside))
        points = build.op("Where", is_at_infinity, outside, points)
    if is_nearest:  # TensorFlow rounds halves away from zero, and GridSample to the even number.
        rounded = build.op("Floor", build.op("Add", build.op("Abs", points), build.number(0.5)))
        points = build.op("Mul", rounded, build.op("Sign", points))
    doubled = build.op("Add", build.op("Mul", points, build.number(2)), build.number(1))
    grid = build.op("Sub", build.op("Div", doubled, sizes), build.number(1))

    def sampled(value: str) -> str:
        mode = "nearest" if is_nearest else "bilinear"
        return op.to_own_layout(build.op("GridSample", op.to_onnx_layout(value, 4), grid, mode=mode), 4)

    value = sampled(image)
    may_fill = fill_mode == "CONSTANT" or is_at_infinity
    if may_fill and len(op.inputs) > 3 and not np.array_equal(np.asarray(op.constant(3)), 0):
        ones = _ones(
            build, build.op("Concat", build.slice(build.op("Shape", image), [0], [3], [0]), build.integers([1]), axis=0)
        )
        outside = build.op("Sub", build.number(1), sampled(ones))
        value = build.op("Add", value, build.op("Mul", outside, op.inputs[3]))
    op.finish(build.cast(value, op.dtype()))


def _ones(build: Builder, shape: str) -> str:
    return build.op("ConstantOfShape", shape, value=numpy_helper.from_array(np.ones(1, np.float32)))


def _width_and_height(op: Op) -> str:
    """Return the input's width and height as floats on the device, by counting ones."""
    build = op.build
    _, height, width, _ = op.shape() or (None,) * 4
    if height and width:
        return build.constant(np.array([width, height], np.float32))
    lengths = (build.slice(build.op("Shape", op.inputs[0]), [axis], [axis + 1], [0]) for axis in (2, 1))
    return build.op("Concat", *(build.reduce("ReduceSum", _ones(build, length), [0]) for length in lengths), axis=0)


def _source_points(op: Op) -> tuple[str, str | None]:
    """Return the point that each output pixel is read from, as [batch, height, width, 2], and any mask of k = 0."""
    build = op.build
    transforms = build.unsqueeze(op.inputs[1], [1, 2])
    batch = build.slice(build.op("Shape", op.inputs[0]), [0], [1], [0])
    transforms = build.op("Expand", transforms, build.op("Concat", batch, build.integers([1, 1, 1]), axis=0))
    size = op.cast(2, TensorProto.INT64)
    y, x = (
        build.reshape(
            build.cast(
                build.count_to(build.op("Gather", size, build.number(axis, TensorProto.INT64))), TensorProto.FLOAT
            ),
            shape,
        )
        for axis, shape in ((0, [-1, 1, 1]), (1, [-1, 1]))
    )

    def terms(*positions: int) -> str:
        return build.op("Gather", transforms, build.integers(positions), axis=3)

    def linear(of_x: str, of_y: str, offset: str) -> str:
        return build.op("Add", build.op("Add", build.op("Mul", of_x, x), build.op("Mul", of_y, y)), offset)

    points = linear(terms(0, 3), terms(1, 4), terms(2, 5))
    known = op.constant(1)
    if known is not None and not known[:, 6:].any():
        return points, None
    scale = linear(terms(6), terms(7), build.number(1))
    return build.op("Div", points, scale), build.op("Equal", scale, build.number(0))


def _moved_inside(build: Builder, points: str, sizes: str, fill_mode: str) -> str:
    """Map the points that lie outside the image as TensorFlow does, which differs from GridSample's own modes."""
    zero, last = build.number(0), build.op("Sub", sizes, build.number(1))

    def whole_part(value: str, divisor: str) -> str:
        return build.op("Floor", build.op("Div", value, divisor))

    if fill_mode == "REFLECT":
        period = build.op("Add", sizes, sizes)
        points = build.op("Sub", points, build.op("Mul", whole_part(points, period), period))
        points = build.op("Min", points, build.op("Sub", build.op("Add", sizes, last), points))
    elif fill_mode == "WRAP":
        turns = whole_part(build.op("Abs", points), build.op("Max", last, build.number(1)))
        below = build.op("Add", points, build.op("Mul", sizes, build.op("Add", turns, build.number(1))))
        above = build.op(
            "Where", build.op("Greater", points, last), build.op("Sub", points, build.op("Mul", sizes, turns)), points
        )
        points = build.op("Where", build.op("Less", points, zero), below, above)
    return build.op("Min", build.op("Max", points, zero), last)
