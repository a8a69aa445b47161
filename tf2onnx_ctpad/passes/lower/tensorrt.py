"""The nodes that TensorRT's parser or builder refuses. These rules are not all of its limits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers
from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op, optional_input
from tf2onnx_ctpad.ir.producers import from_its_source
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.lower.scatter import has_reduction
from tf2onnx_ctpad.shapes.expressions import Size, is_at_most
from tf2onnx_ctpad.shapes.traits import Kind

_MOST_SORTED = 3840


@dataclass(frozen=True)
class RefusedNode:
    node: str
    message: str
    remedy: str | None = None  # None if rewriting the model for TensorRT is the remedy.


def has_dilated_stride(layer: Layer) -> bool:
    return max(layer.strides) > 1 and max(layer.dilations) > 1


def why_refused(layer: Layer) -> str | None:
    if layer.is_ours:
        return "TensorRT does not have our op, and misreads it in a file from release 0.1.0"
    return "TensorRT takes no ConvTranspose with both a stride and a dilation" if has_dilated_stride(layer) else None


def _may_exceed(scope: Scope, top_k: NodeProto, limit: int) -> bool:
    count = scope.sizes.scalar(top_k.input[1]) if len(top_k.input) > 1 else Size(attribute(top_k, "k"))
    return count is not None and count.is_from_shapes and not is_at_most(count, Size(limit))


def refusals(root: Scope) -> Iterator[RefusedNode]:
    for_a_scatter = from_its_source(root.index.model.proto, "--target tensorrt", "move that step out of the model")
    for layer in read_layers(root):
        if reason := why_refused(layer):
            is_stuck = not layer.is_ours and (layer.is_quantized or not layer.scope.is_stored(layer.node.input[1]))
            yield RefusedNode(layer.name, reason, "give the layer constant float weights" if is_stuck else None)
    for scope, node in root.walk():
        if is_op(node, "Compress", "Unique"):
            remedy = "cut the model before that node, and do the rest in your own code"
            yield RefusedNode(scope.name_of(node), f"TensorRT does not have {node.op_type}", remedy)
        elif is_op(node, "ScatterND") and has_reduction(node):
            remedy = for_a_scatter
            yield RefusedNode(scope.name_of(node), "TensorRT-RTX has no scatter with a reduction", remedy)
        elif is_op(node, "TopK") and _may_exceed(scope, node, _MOST_SORTED):
            remedy = f"if it is part of a scatter, {for_a_scatter}"
            yield RefusedNode(scope.name_of(node), f"TensorRT's TopK takes a K of {_MOST_SORTED:,} at most", remedy)
    for scope, node in root.walk():
        zero = scope.constant(optional_input(node, 2)) if is_kind(node, Kind.QUANTIZER) else None
        if zero is not None and zero.any():
            remedy = "convert the float model, and quantize that symmetrically"
            yield RefusedNode(scope.name_of(node), "TensorRT takes no zero point other than 0", remedy)
            return  # Nearly every layer of such a model has one.
