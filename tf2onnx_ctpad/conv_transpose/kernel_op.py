"""What a model that holds our op must carry: its opset import, and a function of the same name with the `crop` form."""

from __future__ import annotations

from onnx import AttributeProto, FunctionProto, ModelProto, helper

from tf2onnx_ctpad.common.constants import DOMAIN, KERNEL_OP, OP_VERSION
from tf2onnx_ctpad.ir.nodes import all_nodes, keep_only, standard_opset

CROP_BOUNDS = ("starts", "ends", "axes")
_FIRST_IR_WITH_FUNCTIONS = 8
# TensorRT ignores a ConvTranspose's attribute references, and would build a wrong engine. It does refuse a call that
# leaves out an input, which ONNX allows. So the function has one input that no call gives.
_INPUTS = ["X", "W", "B", "not_for_tensorrt"]


def uses_kernel(model: ModelProto) -> bool:
    return any(node.domain == DOMAIN for node in all_nodes(model))


def misleads_tensorrt(model: ModelProto) -> bool:
    """Return whether the model has our function as release 0.1.0 wrote it, which TensorRT misreads."""
    return uses_kernel(model) and any(item.domain == DOMAIN and item.input == _INPUTS[:3] for item in model.functions)


def update_imports(model: ModelProto) -> None:
    """Give `model` our function and opset if a node uses them, and take them away if none does."""
    if not uses_kernel(model) or misleads_tensorrt(model):
        keep_only(model.functions, lambda function: function.domain != DOMAIN)
    if not uses_kernel(model):
        for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
            keep_only(imports, lambda item: item.domain != DOMAIN)
    elif all(function.domain != DOMAIN for function in model.functions):
        keep_only(model.opset_import, lambda item: item.domain != DOMAIN)
        model.opset_import.add(domain=DOMAIN, version=OP_VERSION)
        model.functions.insert(0, _crop_function(standard_opset(model)))
        if model.ir_version < 4:  # It had to list its weights as inputs, which would now make them variable and slow.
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
    nodes = [convolve]
    crop = helper.make_node("Slice", ["uncropped"], ["Y"])
    for name in CROP_BOUNDS:
        if opset < 10:
            crop.attribute.append(reference(name, f"crop_{name}"))
        else:
            nodes.append(helper.make_node("Constant", [], [name]))
            nodes[-1].attribute.append(reference("value", f"crop_{name}", AttributeProto.TENSOR))
            crop.input.append(name)
    attributes = ["group", "strides", "dilations", "pads", "output_padding"]
    attributes += [f"crop_{name}" for name in ("pads", "output_padding", *CROP_BOUNDS)]
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function(DOMAIN, KERNEL_OP, _INPUTS, ["Y"], [*nodes, crop], opsets, attributes)
