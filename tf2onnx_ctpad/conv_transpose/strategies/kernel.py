"""`kernel`: our own op, with a function of the same name that runs `crop` where the library is not registered."""

from __future__ import annotations

import numpy as np
from onnx import AttributeProto, FunctionProto, ModelProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.common.constants import DOMAIN, DOMAIN_VERSION, KERNEL_OP
from tf2onnx_ctpad.conv_transpose.layer import Layer, Windows, flat
from tf2onnx_ctpad.conv_transpose.strategies.interface import (
    EmittedLayer,
    Refusal,
    explicit_form,
    respell,
    symmetric_form,
)
from tf2onnx_ctpad.graph.build import TO_THE_END, Builder
from tf2onnx_ctpad.graph.nodes import all_nodes, keep_only, standard_opset

_BOUNDS = ("starts", "ends", "axes")
_FIRST_IR_WITH_FUNCTIONS = 8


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
    as_inputs = standard_opset(layer.scope.document.model) >= 10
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
            for name, values in zip(_BOUNDS, bounds, strict=True)
        },
    )
    # onnxruntime infers no shape for a custom op, and optimises its neighbours less without a rank and channels.
    result_type = helper.make_tensor_type_proto(layer.dtype, [None, layer.channels, *[None] * layer.rank])
    return EmittedLayer(f"{DOMAIN}::{KERNEL_OP}", result_type=result_type)


def update_imports(model: ModelProto) -> None:
    """Give `model` our function and opset if a node uses them, and take them away if none does."""
    used = any(node.domain == DOMAIN for node in all_nodes(model))
    if not used:
        keep_only(model.functions, lambda function: function.domain != DOMAIN)
        for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
            keep_only(imports, lambda item: item.domain != DOMAIN)
    elif all(function.domain != DOMAIN for function in model.functions):
        keep_only(model.opset_import, lambda item: item.domain != DOMAIN)
        model.opset_import.add(domain=DOMAIN, version=DOMAIN_VERSION)
        model.functions.insert(0, _crop_function(standard_opset(model)))
        if model.ir_version < 4:  # it had to list its weights as inputs, which now would make them variable and slow
            weights = {tensor.name for tensor in model.graph.initializer}
            keep_only(model.graph.input, lambda value: value.name not in weights)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _crop_function(opset: int) -> FunctionProto:
    def reference(name: str, source: str, kind: AttributeProto.AttributeType = AttributeProto.INTS) -> AttributeProto:
        return AttributeProto(name=name, ref_attr_name=source, type=kind)

    convolve = helper.make_node("ConvTranspose", ["X", "W", "B"], ["uncropped"])
    convolve.attribute.append(reference("group", "group", AttributeProto.INT))
    convolve.attribute.extend(reference(name, name) for name in ("strides", "dilations"))
    convolve.attribute.extend(reference(name, f"crop_{name}") for name in ("pads", "output_padding"))
    nodes, crop = [convolve], helper.make_node("Slice", ["uncropped"], ["Y"])
    for name in _BOUNDS:
        if opset < 10:
            crop.attribute.append(reference(name, f"crop_{name}"))
        else:
            nodes.append(helper.make_node("Constant", [], [name]))
            nodes[-1].attribute.append(reference("value", f"crop_{name}", AttributeProto.TENSOR))
            crop.input.append(name)
    attributes = ["group", "strides", "dilations", "pads", "output_padding"]
    attributes += [f"crop_{name}" for name in ("pads", "output_padding", *_BOUNDS)]
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function(DOMAIN, KERNEL_OP, ["X", "W", "B"], ["Y"], [*nodes, crop], opsets, attributes)
