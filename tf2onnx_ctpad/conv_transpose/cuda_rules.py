"""Which layers are unsafe on onnxruntime's CUDA provider. The tests hold these rules against the real provider."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers, validate
from tf2onnx_ctpad.ir.editor import graph_of

TOO_MANY_AXES = "it has more than three spatial axes, which cuDNN refuses when the model runs"


def why_dropped(layer: Layer) -> str | None:
    """Return why the provider sends the node to the CPU, or None if it does not."""
    if layer.is_ours:
        return None  # With the library it has a CUDA kernel, and without it the function's pads are symmetric.
    if layer.is_same:
        return "auto_pad=SAME_* may need asymmetric pads, so the provider refuses it"
    if not layer.is_symmetric:
        return "its pads are asymmetric, which cuDNN does not take"
    if layer.dtype == TensorProto.BFLOAT16:
        return "the provider has no bfloat16 ConvTranspose"
    return None


def why_misplaced(layer: Layer) -> str | None:
    """Return why the provider drops the node, or why it keeps one whose padding it cannot compute."""
    if reason := why_dropped(layer):
        return reason
    if layer.output_shape and not layer.is_ours:
        return "output_shape can hand asymmetric pads to cuDNN unchecked"
    return None


def why_unsafe(layer: Layer) -> str | None:
    return why_misplaced(layer) or (TOO_MANY_AXES if layer.rank > 3 else None)


def unsafe_layers(model: ModelProto) -> list[str]:
    validate(model)
    return [layer.name for layer in read_layers(graph_of(model)) if why_unsafe(layer)]
