"""onnxruntime's Sigmoid is off by about 1e-7 however small its result, which dwarfs a mask that noise leaves empty."""

from __future__ import annotations

from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import is_op


def with_exact_sigmoids(loaded: OnnxModel) -> OnnxModel | None:
    """Return a copy that computes 1 / (1 + exp(-x)), if the model has a Sigmoid."""
    copy = loaded.copy()
    editor = ModelEditor(copy)
    for scope, node in editor.root.walk():
        if is_op(node, "Sigmoid") and (dtype := scope.dtype(node.input[0])):
            build = scope.builder(scope.name_of(node))
            power = build.op("Exp", build.op("Neg", node.input[0]))
            build.op("Reciprocal", build.op("Add", power, build.number(1, dtype)))
            scope.replace(node, build.finish(node.output[0]))
    return copy if editor.commit() else None
