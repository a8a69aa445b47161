"""What a Keras file says of itself. This needs no TensorFlow, so a file that cannot load is refused at once."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.errors import CtpadError, require, summary
from tf2onnx_ctpad.load.lambda_layers import refuse_code
from tf2onnx_ctpad.load.model_folders import BUILDER, advice_for, is_of_a_package
from tf2onnx_ctpad.load.spec import SourceOptions, weights_prefix


@dataclass(frozen=True)
class KerasHeader:
    suffix: str  # The usual one for the file's format: ".h5", ".keras" or ".json".
    config: Any  # This is None if the user's code must build the model.
    version: str
    package: str  # The installed Keras that can load the file: "keras" or "tf_keras".


def read_header(path: Path, options: SourceOptions) -> KerasHeader:
    """Describe the file. Raise if it cannot be loaded here, or not with these options."""
    try:
        suffix, version, config = _described(path)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        if isinstance(error, CtpadError):
            raise
        raise CtpadError(f"cannot load {path}, which is cut off or damaged: {summary(error)}") from error
    if config is None and options.imports:
        return KerasHeader(suffix, None, version, "keras")
    if config is None and is_of_a_package(path.parent):
        raise CtpadError(advice_for(path))
    if config is None:
        raise CtpadError(
            f"{path} holds only weights, with no architecture. Give the JSON that model.to_json() returns as the "
            f"model, and add --weights {shell_word(path)}. Or add --import FILE, with a `def {BUILDER}()` that "
            "returns the Keras model"
        )
    if version.startswith(("0.", "1.")):
        raise CtpadError(
            f"{path} is from Keras 1, whose layers no later Keras reads. Load it in Keras 2.2, which translates them, "
            "and save it again"
        )
    if suffix == ".json" and not options.weights:
        raise CtpadError(f"{path} holds only an architecture. Add --weights FILE")
    if not options.imports:  # Those may replace the code.
        refuse_code(path, config, options.trust_model)
    return KerasHeader(suffix, config, version, _package_for(path, version))


def _described(path: Path) -> tuple[str, str, Any]:
    """Return the file's format, the version of the Keras that wrote it, and its architecture."""
    if path.is_file() and require("h5py").is_hdf5(path):
        with require("h5py").File(path, "r") as file:
            version, text = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
        return ".h5", version.decode() if isinstance(version, bytes) else str(version), text and json.loads(text)
    if not path.is_file() and not (path / "model.weights.h5").is_file():
        return "", "", None
    if path.is_dir() or zipfile.is_zipfile(path):
        root = path if path.is_dir() else zipfile.Path(path)
        metadata, config = (json.loads((root / name).read_bytes()) for name in ("metadata.json", "config.json"))
        return ".keras", str(metadata.get("keras_version", "3")), config
    if weights_prefix(path):
        return "", "", None
    config = json.loads(path.read_bytes())
    if isinstance(config, str):  # `json.dump(model.to_json(), file)` is a common way to save it.
        config = json.loads(config)
    # Keras 3 writes no version here, and nor did the first releases, which had other names for a layer's settings.
    is_first = "'W_constraint'" in str(config) and "'module'" not in str(config)
    return ".json", str(config.get("keras_version", "1.0" if is_first else "3")), config


def _package_for(path: Path, version: str) -> str:
    file_is_new, installed_is_new = (not text.startswith("2") for text in (version, _installed("keras")))
    if file_is_new == installed_is_new:
        return "keras"
    if file_is_new:
        raise CtpadError(
            f"{path} is a Keras {version} file, which needs TensorFlow 2.16 or later. Run: pip install -U tensorflow"
        )
    if importlib.util.find_spec("tf_keras") is None:
        release = ".".join(_installed("tensorflow").split(".")[:2]) or "2"
        raise CtpadError(
            f"{path} is a Keras {version} file, which needs the tf_keras that matches your TensorFlow. "
            f'Run: pip install "tf_keras=={release}.*"'
        )
    return "tf_keras"


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # Nightly builds have other names.
        return ""
