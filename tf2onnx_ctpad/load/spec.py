"""Which TensorFlow model the user means, and how to read it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.common.files import PathLike, read_head
from tf2onnx_ctpad.common.formats import FROM_PYTORCH, checkpoint_meta, checkpoint_prefix, is_pytorch, tensorflow_format
from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.load.model_folders import advice_for, is_of_a_package

KINDS = {
    "saved-model": "a SavedModel",
    "keras": "a Keras model",
    "graphdef": "a frozen graph",
    "checkpoint": "a TF1 checkpoint",
    "tflite": "a TFLite model",
    "tfjs": "a TensorFlow.js graph model",
}
_FOLDER_PARTS = (
    *("saved_model.pb*", "fingerprint.pb", "keras_metadata.pb", "variables/*", "assets*/**/*"),  # A SavedModel.
    *("config.json", "metadata.json", "*.h5", "thresholds.json"),  # An unzipped Keras archive, or a package's folder.
)
# Stock tf2onnx also takes a SavedModel under these flags. Each flag and format maps to the loader to use.
_LOADER_FOR_OTHER_FLAG = {("keras", "saved-model"): "saved-model", ("graphdef", "saved-model"): "graphdef"}


@dataclass(frozen=True)
class SourceOptions:
    """Options for reading a source. `unused_options` says which kinds of source take each."""

    inputs: list[str] | None = None
    outputs: list[str] | None = None
    tag: str | None = None
    signature_def: str | None = None
    concrete_function: int | None = None
    use_graph_names: bool = False
    trust_model: bool = False
    load_op_libraries: list[str] | None = None
    state_as_io: bool = True
    imports: list[str] | None = None  # Python files or modules to run first.
    weights: str | None = None
    any_size: bool = False
    values: Mapping[str, Any] | None = None  # These inputs become constants.
    kept_inputs: Sequence[str] = ()  # A training switch among them stays an input, although it has a default.
    shapes: Mapping[str, Sequence[int | None]] | None = None  # Pinned shapes, which some Keras layers need to trace.


@dataclass(frozen=True)
class SourceFile:
    kind: str  # One of KINDS, or for `check` also "onnx" or "reference".
    path: Path
    options: SourceOptions = SourceOptions()

    @property
    def name(self) -> str:
        return str(self.path)

    def files(self) -> list[Path]:
        options = self.options
        others = [*(options.load_op_libraries or ()), *(options.imports or ()), *filter(None, [options.weights])]
        prefix = weights_prefix(Path(options.weights)) if options.weights else None
        return [*self._model_files(), *map(Path, others), *(_checkpoint_files(prefix) if prefix else ())]

    def _model_files(self) -> list[Path]:
        if self.path.is_dir():
            return [file for pattern in _FOLDER_PARTS for file in self.path.glob(pattern)]
        if self.kind == "checkpoint":
            return [self.path, *_checkpoint_files(self.path.with_suffix(""))]
        if self.kind == "tfjs":
            return [self.path, *_tfjs_shards(self.path)]
        return [self.path]


@dataclass(frozen=True)
class SourceObject:
    """A model that is already in memory."""

    kind: str  # One of "keras object", "function" and "graphdef", or for `check` also "onnx".
    model: Any
    options: SourceOptions = SourceOptions()
    signature: Any = None  # The input signature of a Keras model or a function.
    name: str = "the model"

    def files(self) -> list[Path]:
        return []


Source = SourceFile | SourceObject


def weights_prefix(path: Path) -> Path | None:
    """Return the prefix of the checkpoint that `path` names by that prefix, one of its files or its folder."""
    indexes = [item for item in path.iterdir() if item.suffix == ".index"] if path.is_dir() else []
    prefix = checkpoint_prefix(indexes[0] if len(indexes) == 1 else path)
    return prefix if Path(f"{prefix}.index").is_file() else None


def _checkpoint_files(prefix: Path) -> list[Path]:
    starts = (f"{prefix.name}.index", f"{prefix.name}.data-")
    return [prefix.with_name("checkpoint"), *(file for file in prefix.parent.iterdir() if file.name.startswith(starts))]


def _tfjs_shards(path: Path) -> list[Path]:
    try:
        groups = json.loads(path.read_bytes())["weightsManifest"]
        return [path.parent / name for group in groups for name in group["paths"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []  # The loader will say what is wrong.


def locate(location: PathLike, kind: str | None = None, has_imports: bool = False) -> tuple[str, Path]:
    """Return the kind of model at `location`, and the path that its loader wants. `kind` is the flag given, if any."""
    path = Path(location)
    holds_weights = any(path.glob("*.index")) if path.is_dir() else weights_prefix(path)
    found = None if holds_weights and not path.exists() and not checkpoint_meta(path) else tensorflow_format(path)
    if found is None and (kind not in ("graphdef", "tfjs") or path.is_dir()):  # These two have no sure signature.
        if has_imports and kind in (None, "keras") and (holds_weights or path.is_dir()):
            return "keras", path  # The user's code may build it.
        raise CtpadError(_why_no_model(path, kind, bool(holds_weights)))
    if kind and found and kind != found:
        if (kind, found) not in _LOADER_FOR_OTHER_FLAG:
            raise CtpadError(f"{path} is {KINDS[found]}, not {KINDS[kind]}. Use --{found}, or give the path alone")
        found = _LOADER_FOR_OTHER_FLAG[kind, found]
    kind = found or kind or ""
    if kind == "saved-model" and path.is_file():
        return kind, path.parent
    if kind == "checkpoint":
        return kind, checkpoint_meta(path) or path
    return kind, path


def _why_no_model(path: Path, kind: str | None, holds_weights: bool) -> str:
    if path.suffix.lower() == ".onnx":
        return f"{path} is already ONNX. Run: tf2onnx-ctpad fix {shell_word(path)} -o fixed.onnx"
    if is_pytorch(path):
        return f"{path} {FROM_PYTORCH}"
    if holds_weights:
        return (
            f"{path} holds weights but no graph (no single .meta file). Export a SavedModel instead, "
            "or give a Keras architecture in JSON as the model, and the checkpoint's prefix with --weights"
        )
    has_parts = any(path.glob("*.h5")) and (path / "config.json").is_file()
    if has_parts or is_of_a_package(path if path.is_dir() else path.parent):
        return advice_for(path)
    if path.is_file() and (path.suffix.lower() == ".json" or read_head(path).lstrip().startswith(b"{")):
        try:
            json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            return f"{path} is not valid JSON: {summary(error)}"
        return f"{path} is JSON, but not a Keras architecture or a TensorFlow.js model"
    expected = KINDS[kind] if kind else "a SavedModel, .keras, .h5, .tflite, frozen .pb or TF1 checkpoint"
    return f"{path} is not {expected}, or it is damaged"
