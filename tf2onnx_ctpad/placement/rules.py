"""What onnxruntime's CUDA provider does with a model, as rules that need no GPU.

The tests hold these rules against the real provider.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from tf2onnx_ctpad.conv_transpose.layer import Layer

_DROP_RULES: tuple[tuple[Callable[[Layer], bool], str], ...] = (
    (lambda layer: layer.is_same, "auto_pad=SAME_* may need asymmetric pads, so the provider refuses it"),
    (lambda layer: not layer.is_symmetric, "its pads are asymmetric, which cuDNN does not take"),
    (lambda layer: layer.dtype == TensorProto.BFLOAT16, "the provider has no bfloat16 ConvTranspose"),
    # Not a refusal but worse: the provider keeps the node, so we count it as unsafe on purpose.
    (lambda layer: bool(layer.output_shape), "output_shape can hand asymmetric pads to cuDNN unchecked"),
)

# For each op: the first opset that some release has no CUDA kernel for, and those releases.
OPSET_GAPS = {
    "ConvTranspose": (22, "up to 1.26"),
    "Pad": (19, "1.24"),
    "Reshape": (24, "up to 1.26"),
    "Transpose": (24, "up to 1.25"),
}
SAFE_OPSET = 18


def why_off_gpu(layer: Layer) -> str | None:
    if layer.is_ours:
        return None  # with the library it has a CUDA kernel, and without it the function is symmetric
    return next((reason for applies, reason in _DROP_RULES if applies(layer)), None)
