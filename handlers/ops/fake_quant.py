"""Fake quantization. ONNX's integers always have their full range, so a narrower one is clipped first.

FakeQuant(x, narrow_range=True)  ->  DequantizeLinear(QuantizeLinear(Clip(x, lowest step, highest step)))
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

    value = op.inputs[0]
    lowest, highest = (np.asarray((end - zero) * step, np.float32) for end in (first, last))
    if is_per_channel or build.opset < 11:
        value = build.op("Min", build.op("Max", value, build.constant(lowest)), build.constant(highest))
    elif first or bits < 8 or not step:
        value = build.op("Clip", value, build.constant(lowest), build.constant(highest))
    is_symmetric = first and (zero == 2 ** (bits - 1)).all()  # TensorRT takes only a zero point of 0.
    zero_point = np.zeros(zero.shape, np.int8) if is_symmetric else np.asarray(zero, np.uint8)
    operands = build.constant(scale), build.constant(zero_point)
    axis = len(op.shape() or ()) - 1 if is_per_channel else None
    op.finish(
        op.main("DequantizeLinear", build.op("QuantizeLinear", value, *operands, axis=axis), *operands, axis=axis)
    )
