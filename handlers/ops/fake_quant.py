"""Fake quantization. TensorFlow rounds a value between two steps upwards, and QuantizeLinear to the even step.

Pixels and the results of an earlier quantizer often lie just there, so the value is put on its step first. ONNX's
integers always have their full range, so a narrower one is clipped.

    FakeQuant(x)  ->  DequantizeLinear(QuantizeLinear(Floor(Clip(x) / step + 0.5) * step))
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op


def fake_quant(op: Op) -> None:
    limits = [op.constant(1), op.constant(2)] if len(op.inputs) > 1 else [op.attribute("min"), op.attribute("max")]
    bits, build = op.attribute("num_bits", 8), op.build
    is_per_channel = op.type.endswith("PerChannel")
    if any(limit is None for limit in limits):
        op.refuse("computes its range at run time. Export the model for inference, with training=False")
    if bits > 8:
        op.refuse(f"has {bits} bits, and QuantizeLinear has 8")
    if build.opset < (13 if is_per_channel else 10):
        op.refuse(f"needs opset {13 if is_per_channel else 10} or later")

    # As in TensorFlow, the range is moved so that one step is exactly 0, and all of this is computed in float32.
    low, high = (np.asarray(limit, np.float32) for limit in limits)
    first, last = np.float32(bool(op.attribute("narrow_range"))), np.float32(2**bits - 1)
    step = (high - low) / (last - first)
    scale = np.asarray(np.where(step > 0, step, 1), np.float32)  # A range that was never set gives only zeros.
    zero = np.floor(np.clip(first - low / scale, first, last).astype(np.float64) + 0.5).astype(np.float32)

    value, weights = op.inputs[0], op.constant(0)
    lowest, highest = (np.asarray((end - zero) * step, np.float32) for end in (first, last))
    # These are TensorFlow's own operations, since another order would round otherwise.
    inverse = (last - first) / np.where(step > 0, high - low, np.float32(1))
    offset = np.floor(-lowest * inverse + np.float32(0.5))
    divides = op.type == "FakeQuantWithMinMaxVars"
    if weights is not None:
        shifted = np.clip(weights, lowest, highest) - lowest
        steps = np.floor((shifted / scale if divides else shifted * inverse) - offset + np.float32(0.5))
        value = build.constant(np.asarray(steps * scale, np.float32))
    elif is_per_channel or build.opset < 11:
        value = build.op("Min", build.op("Max", value, build.constant(lowest)), build.constant(highest))
    elif first or bits < 8 or not step:
        value = build.op("Clip", value, build.constant(lowest), build.constant(highest))
    if weights is None:
        scaling = ("Div", scale) if divides else ("Mul", inverse)
        for op_type, operand in (("Sub", lowest), scaling, ("Sub", offset), ("Add", 0.5)):
            value = build.op(op_type, value, build.constant(np.asarray(operand, np.float32)))
        value = build.op("Mul", build.op("Floor", value), build.constant(scale))
    is_symmetric = first and (zero == 2 ** (bits - 1)).all()  # TensorRT takes only a zero point of 0.
    zero_point = np.zeros(zero.shape, np.int8) if is_symmetric else np.asarray(zero, np.uint8)
    operands = build.constant(scale), build.constant(zero_point)
    axis = len(op.shape() or ()) - 1 if is_per_channel else None
    op.finish(
        op.main("DequantizeLinear", build.op("QuantizeLinear", value, *operands, axis=axis), *operands, axis=axis)
    )


def quantize_and_dequantize(op: Op) -> None:
    """The symmetric kind. Up to 8 bits it ends in a QuantizeLinear too, which tells TensorRT the scale."""
    build, dtype, is_third = op.build, op.dtype(), op.type.endswith("V3")
    bits = op.constant(3) if is_third else op.attribute("num_bits", 8)
    axis, rank, is_signed = op.attribute("axis", -1), len(op.shape() or ()), bool(op.attribute("signed_input", True))
    if bits is None or (axis != -1 and not rank):
        op.refuse("has a number of bits, or a rank, that is known only at run time")
    if build.opset < (10 if bits <= 8 else 11):
        op.refuse(f"needs opset {10 if bits <= 8 else 11} or later")
    last = 2 ** (int(bits) - is_signed) - 1
    first = (bool(op.attribute("narrow_range")) - last - 1) * is_signed
    others = [other for other in range(rank) if other != axis]
    value, *limits = op.inputs[:3]
    has_range = op.attribute("range_given", is_third)
    if not has_range:
        names = ("ReduceMin", "ReduceMax")
        if axis == -1:
            limits = [build.op(name, value, keepdims=0) for name in names]
        else:
            limits = [build.reduce(name, value, others, keepdims=False) if others else value for name in names]
    scale, step = _scale_and_step(build, dtype, limits, (first, last))

    def number(value: float) -> str:
        return build.number(value, dtype)

    def spread(vector: str) -> str:
        return vector if axis == -1 else build.unsqueeze(vector, others)

    value = build.op("Mul", value, spread(scale))
    if has_range:
        value = build.op("Min", build.op("Max", value, number(first)), number(last))
    if op.attribute("round_mode") == "HALF_UP":
        value = build.op("Floor", build.op("Add", value, number(0.5)))
    elif build.opset >= 11:  # Before that, the QuantizeLinear rounds.
        value = build.op("Round", value)
    value = build.op("Mul", value, spread(step))
    if bits <= 8 and dtype == TensorProto.FLOAT and (axis == -1 or build.opset >= 13):
        zero = build.constant(np.zeros((), np.int8 if is_signed else np.uint8))
        zero = zero if axis == -1 else build.op("Expand", zero, build.op("Shape", step))
        operands = build.op("Where", build.op("Greater", step, number(0)), step, number(1)), zero
        along = None if axis == -1 else axis
        value = op.main(
            "DequantizeLinear", build.op("QuantizeLinear", value, *operands, axis=along), *operands, axis=along
        )
    elif build.opset < 11:
        op.refuse("needs opset 11 or later")
    op.finish(value)


def _scale_and_step(build: Builder, dtype: int, limits: list[str], ends: tuple[int, int]) -> tuple[str, str]:
    """Of the range's two ends, the one that needs the larger step decides."""
    largest = build.number(float(np.finfo(helper.tensor_dtype_to_np_dtype(dtype)).max), dtype)
    scales, steps = [], []
    for limit, end in zip(limits, (build.number(end, dtype) for end in ends), strict=True):
        counts = build.op("Greater", build.op("Mul", end, limit), build.number(0, dtype))
        scales.append(build.op("Where", counts, build.op("Div", end, limit), largest))
        steps.append(build.op("Div", limit, end))
    is_by_the_lower = build.op("Less", *scales)
    return build.op("Where", is_by_the_lower, *scales), build.op("Where", is_by_the_lower, *steps)
