"""Which TensorFlow model the user means, and how to read it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.common.formats import checkpoint_meta, tensorflow_format
from tf2onnx_ctpad.errors import CtpadError

KINDS = {
    "saved-model": "a SavedModel",
    "keras": "a Keras model",
    "graphdef": "a frozen graph",
    "checkpoint": "a TF1 checkpoint",
    "tflite": "a TFLite model",
    "tfjs": "a TensorFlow.js graph model",
}
# Stock also takes a SavedModel under these flags.
_STAND_INS = {("keras", "saved-model"): "saved-model", ("graphdef", "saved-model"): "graphdef"}


@dataclass(frozen=True)
class SourceSpec:
    kind: str
    path: Path
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    tag: str | None = None
    signature_def: str | None = None
    concrete_function: int | None = None
    use_graph_names: bool = False
    large_model: bool = False
    trust_model: bool = False

    def files(self) -> list[Path]:
        """The files that make up the model, which no output may replace."""
        if self.path.is_dir():
            parts = ("saved_model.pb*", "fingerprint.pb", "variables/*", "assets/*", "*.json", "*.weights.h5")
            return [file for part in parts for file in self.path.glob(part)]
        shards = (f"{self.path.stem}.index", f"{self.path.stem}.data-", "group")
        has_shards = self.kind in ("checkpoint", "tfjs")
        return [
            self.path,
            *(file for file in self.path.parent.iterdir() if has_shards and file.name.startswith(shards)),
        ]


def locate(location: PathLike, kind: str | None = None) -> tuple[str, Path]:
    """The kind of model at `location`, and the path that its loader wants. `kind` is the flag given, if any."""
    path = Path(location)
    found = tensorflow_format(path)
    if found is None and (kind not in ("graphdef", "tfjs") or path.is_dir()):  # those two have no sure signature
        if path.suffix.lower() == ".onnx":
            raise CtpadError(f"{path} is already ONNX. Run: tf2onnx-ctpad fix {path} -o OUT")
        if path.suffix == ".index" or any(path.glob("*.index")):
            raise CtpadError(f"{path} holds weights but no graph (no single .meta file). Export a SavedModel instead")
        expected = KINDS[kind] if kind else "a SavedModel, .keras, .h5, .tflite, frozen .pb or TF1 checkpoint"
        raise CtpadError(f"{path} is not {expected}, or it is damaged")
    if kind and found and kind != found:
        if (kind, found) not in _STAND_INS:
            raise CtpadError(f"{path} is {KINDS[found]}, not {KINDS[kind]}. Use --{found}, or give the path alone")
        found = _STAND_INS[kind, found]
    kind = found or kind or ""
    if kind == "saved-model" and path.is_file():
        return kind, path.parent
    return kind, (checkpoint_meta(path) or path) if kind == "checkpoint" else path
