"""Which nodes are transposed convolutions, and what the graph index must know of them."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from tf2onnx_ctpad.common.constants import DOMAIN, KERNEL_OP, OP_VERSION
from tf2onnx_ctpad.graph.build import MakeTensor
from tf2onnx_ctpad.graph.dialect import Dialect
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import attribute, is_op
from tf2onnx_ctpad.graph.scope import ReadExternal


def is_layer(node: NodeProto) -> bool:
    return is_op(node, "ConvTranspose") or (node.domain, node.op_type) == (DOMAIN, KERNEL_OP)


def open_editor(
    model: ModelProto, read_external: ReadExternal | None = None, make_tensor: MakeTensor = numpy_helper.from_array
) -> ModelEditor:
    return ModelEditor(model, DIALECT, read_external, make_tensor)


def _is_misinferred(node: NodeProto, stored: Mapping[str, TensorProto]) -> bool:
    """ONNX's inference may disagree with a runtime on SAME with an output_padding or a short kernel."""
    if not is_op(node, "ConvTranspose"):
        return False
    references = {item.name for item in node.attribute if item.ref_attr_name}
    if "auto_pad" not in references and attribute(node, "auto_pad") not in (b"SAME_UPPER", b"SAME_LOWER"):
        return False
    if references:
        return True
    weights = stored.get(node.input[1]) if len(node.input) > 1 else None
    kernel = attribute(node, "kernel_shape") or (weights.dims[2:] if weights else [1])
    try:
        return any(attribute(node, "output_padding", ())) or min(kernel) < max(attribute(node, "strides", [1]))
    except (TypeError, ValueError):
        return True  # malformed attributes, which the layer's reader reports


DIALECT = Dialect(is_layer, _is_misinferred, {DOMAIN: OP_VERSION})
