"""Telling TensorFlow's file formats apart by their content, without TensorFlow."""

from __future__ import annotations

import json
import re
import zipfile
from pathlib import Path

from tf2onnx_ctpad.common.files import read_head

# A GraphDef opens with a node (field 1) whose own first field is its name; a SavedModel with version 1 and then a
# MetaGraphDef (field 2). ONNX also opens with a version, but version 1 is long gone.
_GRAPH_DEF = re.compile(rb"\n[\x80-\xff]*[\x00-\x7f]\n")
_SAVED_MODEL = b"\x08\x01\x12"
FROM_PYTORCH = "is from PyTorch. Export it with torch.onnx.export, and run `fix` on that file"


def tensorflow_format(path: Path) -> str | None:
    """Return the `convert` flag that reads `path`, without its dashes, or None if it is not a TensorFlow model."""
    if path.is_dir():
        if (path / "saved_model.pb").is_file() or (path / "saved_model.pbtxt").is_file():
            return "saved-model"
        if (path / "config.json").is_file() and (path / "model.weights.h5").is_file():
            return "keras"
        return "checkpoint" if checkpoint_meta(path) else None
    if checkpoint_meta(path):
        return "checkpoint"
    head = read_head(path)
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"\x89HDF") or _is_keras_archive(path):
        return "keras"
    if head.startswith(_SAVED_MODEL) or path.name == "saved_model.pbtxt":
        return "saved-model"
    if _GRAPH_DEF.match(head):
        return "graphdef"
    return _json_format(path) if path.suffix.lower() == ".json" or head.lstrip().startswith(b"{") else None


def _json_format(path: Path) -> str | None:
    try:
        content = json.loads(path.read_bytes())
        keys = set(json.loads(content) if isinstance(content, str) else content)
    except (ValueError, TypeError, RecursionError):
        return None
    return "tfjs" if "modelTopology" in keys else "keras" if {"class_name", "config"} <= keys else None


def is_pytorch(path: Path) -> bool:
    return path.is_file() and (head := read_head(path)).startswith(b"PK") and b"/data.pkl" in head


def _is_keras_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "config.json" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def checkpoint_prefix(path: Path) -> Path:
    return Path(re.sub(r"\.(index|data-\d+-of-\d+)$", "", str(path)))


def checkpoint_meta(path: Path) -> Path | None:
    """Return the `.meta` file of the TF1 checkpoint that `path` names by its folder, its prefix or any of its files."""
    if path.is_dir() or (path.name == "checkpoint" and path.is_file()):
        folder = path if path.is_dir() else path.parent
        state = folder / "checkpoint"
        text = state.read_text(errors="replace") if state.is_file() else ""
        # The recorded path is often that of another machine, so only its last part counts.
        latest = re.search(r'(?<!\w)model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', text)
        metas = sorted(item for item in folder.iterdir() if item.suffix.lower() == ".meta")
        named = [meta for meta in metas if latest and meta.stem == latest[1]]
        return named[0] if named else metas[0] if len(metas) == 1 else None
    prefix = checkpoint_prefix(path).name
    if path.suffix.lower() == ".meta":
        return path if path.is_file() else None
    meta = path.with_name(f"{prefix}.meta")
    # Other tools also put a `.meta` file beside a model, so a file that exists must itself be part of a checkpoint.
    return meta if meta.is_file() and (prefix != path.name or not path.exists()) else None
