"""`kernel`: our own op, with a function of the same name that runs `crop` where the library is not registered."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tf2onnx_ctpad.common.constants import DOMAIN, KERNEL_OP
from tf2onnx_ctpad.conv_transpose.geometry import Windows, flat
from tf2onnx_ctpad.conv_transpose.kernel_op import CROP_BOUNDS
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import (
    EmittedLayer,
    Refusal,
    Strategy,
    explicit_form,
    respell,
    symmetric_form,
)
from tf2onnx_ctpad.conv_transpose.tail import Tail
from tf2onnx_ctpad.ir.build import TO_THE_END, Builder
from tf2onnx_ctpad.ir.nodes import standard_opset


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    if layer.is_quantized:
        raise Refusal("its weights are quantized")
    if layer.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise Refusal("the kernel takes only float32 and float16")
    if not 1 <= layer.rank <= 3:
        raise Refusal("the kernel takes only one to three spatial axes")
    pads, extras = explicit_form(layer, windows)
    crop_pads, crop_extras, rest = symmetric_form(layer, windows)
    bounds = ([w.begin for w in rest], [-w.end or TO_THE_END for w in rest], list(range(2, layer.rank + 2)))
    as_inputs = standard_opset(layer.scope.index.model.proto) >= 10
    respell(
        layer,
        build,
        list(layer.node.input),
        KERNEL_OP,
        DOMAIN,
        strides=layer.strides,
        dilations=layer.dilations,
        pads=flat(pads),
        output_padding=extras,
        crop_pads=flat(crop_pads),
        crop_output_padding=crop_extras,
        **{
            f"crop_{name}": numpy_helper.from_array(np.array(values, np.int64)) if as_inputs else values
            for name, values in zip(CROP_BOUNDS, bounds, strict=True)
        },
    )
    # onnxruntime infers no shape for a custom op, and optimises its neighbours less without a rank and channels.
    result_type = helper.make_tensor_type_proto(layer.dtype, [None, layer.channels, *[None] * layer.rank])
    return EmittedLayer(result_type=result_type)


def has_form(layer: Layer, tail: Tail) -> bool:
    return layer.is_ours and layer.is_explicit and not tail.slices


STRATEGY = Strategy(f"{DOMAIN}::{KERNEL_OP}", emit, has_form)
