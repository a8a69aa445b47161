"""Keeping a copy of a file that a repair in place would leave without what `--match tensorflow` needs."""

from __future__ import annotations

import os
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike, unused_stem, write_atomically
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.placement.auditing import audit


def keep_original(original: OnnxFile, output: PathLike, match: str) -> Path | None:
    """Copy the file if `output` is about to replace it, and return the copy's path. Its external weights stay."""
    path = original.path
    if path is None or match == "tensorflow" or os.path.realpath(path) != os.path.realpath(output):
        return None
    if all(finding.kind != "wrong-side" for finding in audit(original).findings):
        return None
    copy = Path(f"{unused_stem(path.with_name(f'{path.stem}.original'), [path.suffix])}{path.suffix}")
    write_atomically(copy, path.read_bytes())
    return copy


def kept_original_text(copy: Path) -> str:
    return f"The original is kept as {copy}, since only it can still be repaired with --match tensorflow."
