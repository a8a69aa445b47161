"""Files from tf2onnx that crop the other side from TensorFlow. A repair gives one reading, and loses the other."""

from __future__ import annotations

import os
from pathlib import Path

from onnx import ModelProto

from tf2onnx_ctpad.common.files import PathLike, unused_stem, write_atomically
from tf2onnx_ctpad.conv_transpose.windows import wrong_side_layers
from tf2onnx_ctpad.ir.model import OnnxModel


def restored_notice(original: ModelProto, match: str) -> str | None:
    names = wrong_side_layers(original) if match == "tensorflow" else []
    if not names:
        return None
    return (
        f"In the original, these layers crop, or may crop, the other side from TensorFlow: {', '.join(names)}. "
        "The new model computes TensorFlow's values, and so differs from the original on purpose. "
        "--match ort keeps the file's own values."
    )


def keep_original(original: OnnxModel, output: PathLike, given_match: str | None) -> str | None:
    """Copy such a file if `output` is about to replace it, and return a sentence on that. Its external weights stay."""
    path = original.path
    if path is None or given_match == "tensorflow" or os.path.realpath(path) != os.path.realpath(output):
        return None
    if not wrong_side_layers(original.proto):
        return None
    copy = Path(f"{unused_stem(path.with_name(f'{path.stem}.original'), [path.suffix])}{path.suffix}")
    write_atomically(copy, path.read_bytes(), mode_of=path)
    return f"The original is kept as {copy}, since only it can still be repaired with another --match."
