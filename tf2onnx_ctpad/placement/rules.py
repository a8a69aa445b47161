"""The CUDA kernels that other onnxruntime releases lack, and the fix for a node that has none."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from tf2onnx_ctpad.common.options import FOLD_QUANTIZED_WEIGHTS
from tf2onnx_ctpad.ir.producers import from_its_source

SAFE_OPSET = 17

_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool")
# For each release that was probed, newest first, this gives the first opset at which ops have no CUDA kernel.
_GAPS: dict[str, dict[int, tuple[str, ...]]] = {
    "1.32": {22: ("MaxPool", "InstanceNormalization", "Elu", "Selu", "Dropout")},
    "1.26": {
        19: ("Equal",),
        20: ("ReduceMax", "ReduceMin"),
        22: ("ConvTranspose", "Softplus"),
        24: ("Reshape", "Cast"),
    },
    "1.23": {
        19: ("Pad", "Resize", "AveragePool"),
        21: ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Cast"),
        22: ("Conv", *_POOLS, "HardSigmoid", "Softsign", "ThresholdedRelu"),
    },
    "1.17": {13: ("ArgMax",), 18: ("Pad", "Resize")},
}


def last_release_without(op_type: str, opset: int) -> str | None:
    """Return the newest probed release that has no CUDA kernel for the op at this opset."""
    for release, gaps in _GAPS.items():
        if any(opset >= first and op_type in op_types for first, op_types in gaps.items()):
            return release
    return None


def at_a_safe_opset(model: ModelProto) -> str:
    return from_its_source(model, f"--opset {SAFE_OPSET}", f"export it again at opset {SAFE_OPSET}")


def remedy_for_missing_kernel(op_type: str, dtype: int, opset: int, model: ModelProto) -> str:
    if op_type == "DequantizeLinear" and dtype == TensorProto.INT32:
        return f"open the session with the entry {FOLD_QUANTIZED_WEIGHTS}=1. A TFLite source also takes --dequantize"
    if any(word in op_type for word in ("uantize", "QLinear", "Integer")):
        return "serve the float model on a GPU, with --float16. For a TFLite source: convert --dequantize"
    if opset > SAFE_OPSET and last_release_without(op_type, opset):
        return at_a_safe_opset(model)
    if op_type == "OneHot":
        return from_its_source(
            model, "", "in the source model, compare the indices with a range of the classes instead"
        )
    if dtype in (TensorProto.DOUBLE, TensorProto.BFLOAT16):
        return "make the source model compute in float32"
    if dtype not in (TensorProto.FLOAT, TensorProto.UNDEFINED):
        return "in the source model, do this step in float32, or move it out of the model"
    return "in the source model, replace this step, or move it out of the model"
