"""Which converter made a file, and so what its user can do about it."""

from __future__ import annotations

from onnx import ModelProto

from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.ir.model import OnnxModel


def made_from_tensorflow(model: ModelProto) -> bool:
    return model.producer_name in ("tf2onnx", "keras2onnx") or model.graph.name == "tf2onnx"


def from_its_source(model: ModelProto, flags: str, otherwise: str) -> str:
    """Advise `convert` only to someone who has a TensorFlow model."""
    command = f"tf2onnx-ctpad convert SOURCE -o model.onnx {flags}".strip()
    return f"convert its TensorFlow model again: {command}" if made_from_tensorflow(model) else otherwise


def fix_command(model: OnnxModel) -> str:
    return f"tf2onnx-ctpad fix {shell_word(model.path or 'MODEL.onnx')} -o fixed.onnx"
