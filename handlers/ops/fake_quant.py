"""Fake quantization. TensorFlow rounds a value between two steps upwards, and QuantizeLinear to the even step.

Pixels and the results of an earlier quantizer often lie just there, so the value is put on its step first. ONNX's
integers always have their full range, so a narrower one is clipped.

    FakeQuant(x)  ->  DequantizeLinear(QuantizeLinear(Floor(Clip(x) / step + 0.5) * step))
"""

from __future__ import annotations

import numpy as np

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
