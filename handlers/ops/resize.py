"""Resizing. ONNX's Resize is used only where it computes what TensorFlow does, which depends on method and sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import TensorProto
from tensorflow.python.eager import context

from tf2onnx_ctpad.ir.nodes import Array, channels_first, channels_last
from tf2onnx_ctpad_handlers.ops import resize_taps
from tf2onnx_ctpad_handlers.ops.op import Op

FLOAT = TensorProto.FLOAT
FACTORS = "ctpad_factors"  # An idiom sets this attribute where it has proved whole factors.
RESIZABLE = (FLOAT, TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT32)
_MODES = {"ResizeBilinear": "linear", "ResizeBicubic": "cubic"}
_PIXELS_AT_ONCE = 512  # TensorFlow is asked for the weights of this many pixels in one call.


def nearest(op: Op) -> None:
    """Convert a nearest resize to Resize at whole factors, and otherwise to a Gather for each axis.

    A position between two pixels goes to the side that TensorFlow's float32 rounding picks, so the Gather's indices
    are computed exactly as TensorFlow computes them.
    """
    factors = op.attribute(FACTORS)
    sizes = op.spatial(op.shape() or [None] * 4)
    if factors and op.dtype() in RESIZABLE and all(map(partial(_repeats_pixels, op), sizes, factors)):
        op.finish(repeat(op, op.inputs[0], [1, *factors, 1]))
        return
    value = op.inputs[0]
    wanted = op.constant(1)
    for axis, size in enumerate(sizes, 1):
        if size and wanted is not None:
            indices = op.build.integers(_picked_by_tensorflow(op, size, int(wanted[axis - 1])))
        else:
            indices = _nearest_indices(op, axis)
        value = op.build.op("Gather", value, indices, axis=axis)
    op.finish(value)


def repeat(op: Op, value: str, factors: list[int]) -> str:
    """Repeat each element of `value` along the spatial axes. `factors` has an entry for every axis."""
    if max(factors) == 1:
        return value
    if factors[-1] != 1:
        return _resize(op, value, factors[2:], "asymmetric", nearest_mode="floor")
    value = op.build.transpose(value, channels_first(len(factors)))
    value = _resize(op, value, factors[1:-1], "asymmetric", nearest_mode="floor")
    return op.build.transpose(value, channels_last(len(factors)))


def _repeats_pixels(op: Op, size: int | None, factor: int) -> bool:
    """Return whether TensorFlow's pick, floor(position * float32(1 / factor)), repeats each pixel `factor` times."""
    if size is not None:
        return np.array_equal(_picked_by_tensorflow(op, size, size * factor), np.arange(size * factor) // factor)
    if op.attribute("align_corners"):
        return False
    # Half-pixel positions lie well inside a pixel. The others lie on its edge, and must not be rounded below that.
    shortfall = 1 - Fraction(float(np.float32(1) / np.float32(factor))) * factor
    return bool(op.attribute("half_pixel_centers")) or shortfall <= Fraction(1, 2**25)


def _picked_by_tensorflow(op: Op, size: int, wanted: int) -> Array:
    return _run_along_height(op, np.arange(size, dtype=np.int32).reshape(1, -1, 1, 1), wanted).ravel()


def _run_along_height(op: Op, image: Array, wanted: int) -> Array:
    flags = {name: bool(op.attribute(name)) for name in ("align_corners", "half_pixel_centers") if op.attribute(name)}
    return _run_eagerly(lambda: getattr(tf.raw_ops, op.type)(images=image, size=[wanted, 1], **flags))


def _run_eagerly(compute: Callable[[], Any]) -> Array:
    """tf2onnx converts inside a graph's context, where an op would be added to that graph."""
    with context.eager_mode(), tf.device("/cpu:0"):
        return np.asarray(compute())


def _nearest_indices(op: Op, axis: int) -> str:
    if op.build.opset < 9:
        op.refuse("has sizes that are known only at run time, which needs opset 9 or later")
    on = resize_taps.Axis(op, axis)
    positions = on("Add", on.outputs(), 0.5) if op.attribute("half_pixel_centers") else on.outputs()
    positions = on("Mul", positions, on.on_device(on.step()))
    if op.attribute("align_corners"):
        positions = on("Add", positions, 0.5)
    return op.build.as_int64(on("Min", on("Floor", positions), on.last()))


def interpolate(op: Op) -> None:
    """Convert a bilinear or bicubic resize. Its result is float32 whatever the input."""
    factors = op.attribute(FACTORS)
    mode = "asymmetric"
    if op.attribute("half_pixel_centers"):
        mode = "half_pixel"
    elif op.attribute("align_corners"):
        mode = "align_corners"
    is_cubic = op.type == "ResizeBicubic"
    # TensorFlow rounds a bicubic position to 1/1024 of a pixel, which changes nothing when doubling.
    is_exact = not is_cubic or (mode != "align_corners" and factors and all(512 % factor == 0 for factor in factors))
    needs_11 = is_cubic or mode != "asymmetric"
    if (not is_exact or (op.build.opset < 11 and (needs_11 or not factors))) and _at_fixed_sizes(op):
        return
    if op.build.opset < (11 if needs_11 else 9):
        op.refuse(f"has sizes that are known only at run time, which needs opset {11 if needs_11 else 9} or later")
    if not is_exact or (op.build.opset == 9 and not factors):  # Opset 9's Upsample cannot shrink an image.
        _at_any_size(op, resize_taps.bicubic if is_cubic else resize_taps.linear)
        return
    cubic = {}
    if is_cubic:
        cubic = {"cubic_coeff_a": -0.5, "exclude_outside": 1} if mode == "half_pixel" else {"cubic_coeff_a": -0.75}
    op.finish(op.to_own_layout(_resize(op, op.to_onnx_layout(op.cast(0, FLOAT), 4), factors, mode, **cubic), 4))


def _resize(op: Op, data: str, factors: list[int] | None, coordinates: str, **attributes: Any) -> str:
    """Resize `data`, which has channels first, by `factors` or else to the size that `op` asks for."""
    build = op.build
    mode = _MODES.get(op.type, "nearest")
    scales = build.constant(np.array([1, 1, *factors], np.float32)) if factors else None
    if build.opset < 9:
        return op.main("Upsample", data, mode=mode, scales=[1.0, 1.0, *map(float, factors or ())])
    if build.opset < 11:
        return op.main("Resize" if build.opset == 10 else "Upsample", data, scales or _scales(op, data), mode=mode)
    nothing = "" if build.opset >= 13 else build.constant(np.zeros(0, np.float32))
    inputs = [nothing, scales] if scales else [nothing, nothing, _sizes(op, data)]
    return op.main("Resize", data, *inputs, mode=mode, coordinate_transformation_mode=coordinates, **attributes)


def _sizes(op: Op, data: str) -> str:
    kept = op.build.slice(op.build.op("Shape", data), [0], [2], [0])
    return op.build.op("Concat", kept, op.cast(1, TensorProto.INT64), axis=0)


def _scales(op: Op, data: str) -> str:
    build = op.build
    sizes = build.cast(build.op("Shape", data), FLOAT)
    ratios = build.op("Div", build.cast(_sizes(op, data), FLOAT), sizes)
    # The runtime multiplies by these and rounds down, so they must not fall short.
    return build.op("Mul", ratios, build.constant(np.array([1, 1, 1 + 2**-22, 1 + 2**-22], np.float32)))


def _at_fixed_sizes(op: Op) -> bool:
    """Return whether the sizes are fixed, and the op has been converted with the weights that TensorFlow gives."""
    sizes = op.spatial(op.shape() or [None] * 4)
    wanted = op.constant(1)
    if None in sizes or wanted is None:
        return False
    _with_tensorflows_taps(op, [partial(_run_along_height, op, wanted=int(target)) for target in wanted])
    return True


def _with_tensorflows_taps(op: Op, resize_axes: list[Callable[[Array], Array]]) -> None:
    found = []
    for axis, size, resize in zip((2, 3), op.spatial(op.shape()), resize_axes, strict=True):
        pixels, weights = _taps(size, resize)
        found.append((op.build.constant(pixels), op.build.constant(weights[..., None] if axis == 2 else weights)))
    _weigh_taps(op, found)


def _at_any_size(op: Op, taps_of: Callable[[resize_taps.Axis], resize_taps.Taps]) -> None:
    if op.build.opset < 9:
        op.refuse("has sizes that are known only at run time, which needs opset 9 or later")
    (rows, row_weights), (columns, weights) = (taps_of(resize_taps.Axis(op, axis)) for axis in (1, 2))
    build = op.build
    _weigh_taps(op, [(build.as_int64(rows), build.unsqueeze(row_weights, [2])), (build.as_int64(columns), weights)])


def _weigh_taps(op: Op, taps: list[resize_taps.Taps]) -> None:
    """Each output pixel gathers only the pixels that it needs. A matrix product would spread one NaN everywhere."""
    build = op.build
    value = op.to_onnx_layout(op.cast(0, FLOAT), 4)
    before, after = (op.spatial(shape or [None] * 4) for shape in (op.shape(), op.graph.get_shape(op.node.output[0])))
    # A dynamic size is taken to be long. Growing one axis before the other shrinks would take both their lengths.
    growths = [
        (new if new and new > 0 else math.inf) > (old or math.inf) for old, new in zip(before, after, strict=True)
    ]
    for axis, (pixels, weights) in sorted(enumerate(taps, 2), key=lambda item: growths[item[0] - 2]):
        weighted = build.op("Mul", build.op("Gather", value, pixels, axis=axis), weights)
        value = build.reduce("ReduceSum", weighted, [axis], keepdims=False)
    build.nodes[-1].name = op.node.name
    op.finish(op.to_own_layout(value, 4))


def _taps(size: int, resize: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return the input pixels and their weights, each as [taps, output pixels].

    A resize is linear, so its weights are what it makes of the identity: an image with one channel for each row.
    """
    found: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for first in range(0, size, _PIXELS_AT_ONCE):
        identity = np.eye(size, min(_PIXELS_AT_ONCE, size - first), -first, np.float32)
        matrix = resize(identity[None, :, None])[0, :, 0]
        for output, pixel in np.argwhere(matrix):
            found[output].append((first + pixel, matrix[output, pixel]))
    pixels = np.zeros((max(map(len, found.values()), default=1), len(matrix)), np.int64)
    weights = np.zeros(pixels.shape, np.float32)
    for output, taps in found.items():
        pixels[:, output] = taps[0][0]  # Spare taps repeat a pixel that counts anyway.
        pixels[: len(taps), output], weights[: len(taps), output] = zip(*taps, strict=True)
    return pixels, weights


def scale_and_translate(op: Op) -> None:
    """Convert the op that tf.image.resize uses for antialiasing and for the Lanczos, Gaussian and Mitchell kernels."""
    sizes = op.spatial(op.shape() or [None] * 4)
    wanted, scales, shifts = (op.constant(index) for index in (1, 2, 3))
    if None in sizes or wanted is None or scales is None or shifts is None:
        _at_any_size(op, resize_taps.scaled_and_translated)
        return
    kernel = {"kernel_type": op.attribute("kernel_type", "lanczos3"), "antialias": bool(op.attribute("antialias", 1))}

    def resize(image: Array, axis: int) -> Array:
        placing = {"size": [wanted[axis], 1], "scale": [scales[axis], 1], "translation": [shifts[axis], 0]}
        return _run_eagerly(partial(tf.raw_ops.ScaleAndTranslate, images=image, **placing, **kernel))

    _with_tensorflows_taps(op, [partial(resize, axis=axis) for axis in range(2)])


def area(op: Op) -> None:
    if not _at_fixed_sizes(op):
        _at_any_size(op, resize_taps.area)
