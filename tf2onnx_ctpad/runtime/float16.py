"""What running a float16 model takes."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.conv_transpose.dialect import is_layer, open_editor
from tf2onnx_ctpad.graph.nodes import copied, edited, is_op, label

KEEP_IDENTITIES = ["EliminateIdentity"]  # the optimisers to disable for a model from `with_true_rounding`


def has_float16_convolution(model: ModelProto) -> bool:
    convolutions = (item for item in open_editor(model).root.walk() if is_op(item[1], "Conv") or is_layer(item[1]))
    return any(scope.dtype(node.input[1]) == TensorProto.FLOAT16 for scope, node in convolutions)


def with_true_rounding(model: ModelProto) -> ModelProto:
    """A copy in which the CPU provider really stores each float16 value as such.

    Left alone it computes a run of float16 nodes in float32, and so hides the rounding and the overflow that a GPU
    would have. It does keep the type of two Identity nodes in a row.
    """
    editor = open_editor(copied(model))
    for scope, node in editor.root.walk():
        halves = [name for name in node.output if name and scope.dtype(name) == TensorProto.FLOAT16]
        if halves and not is_op(node, "Constant", "If", "Loop", "Scan") and node.domain in ("", DOMAIN):
            build = scope.builder(label(node))
            unrounded = {name: build.name("unrounded") for name in halves}
            for name in halves:
                build.op("Identity", build.op("Identity", unrounded[name]))
                build.finish(name)
            outputs = [unrounded.get(name, name) for name in node.output]
            scope.replace(node, [edited(node, outputs=outputs), *build.nodes])
    editor.commit()
    return editor.model
