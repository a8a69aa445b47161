"""What a Keras file says of itself. This needs no TensorFlow, so a file that cannot load is refused at once."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.errors import CtpadError, require, summary
from tf2onnx_ctpad.load.spec import SourceOptions


@dataclass(frozen=True)
class KerasHeader:
    suffix: str  # The usual one for the file's format: ".h5", ".keras" or ".json".
    config: Any
    package: str  # The installed Keras that can load the file: "keras" or "tf_keras".


def read_header(path: Path, options: SourceOptions) -> KerasHeader:
    """Describe the file. Raise if it cannot be loaded here, or not with these options."""
    try:
        suffix, version, config = _described(path)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        if isinstance(error, CtpadError):
            raise
        raise CtpadError(f"cannot load {path}, which is cut off or damaged: {summary(error)}") from error
    if config is None:
        raise CtpadError(
            f"{path} holds only weights, with no architecture. Give the JSON that model.to_json() returns as the "
            f"model, and add --weights {path}. Or load them in Python, and call tf2onnx_ctpad.convert.from_keras"
        )
    if suffix == ".json" and not options.weights:
        raise CtpadError(f"{path} holds only an architecture. Add --weights FILE")
    # Keras 2 has no safe mode for .h5, so we look for stored code ourselves.
    if not options.trust_model and (names := list(_layers_with_code(config))):
        raise CtpadError(
            f"{path} has a Lambda layer ({', '.join(names)}), whose Python code would run when it is loaded. "
            "If you trust the file, add --trust-model; or export a SavedModel and convert that"
        )
    return KerasHeader(suffix, config, _package_for(path, version))


def _described(path: Path) -> tuple[str, str, Any]:
    """Return the file's format, the version of the Keras that wrote it, and its architecture."""
    if path.is_file() and require("h5py").is_hdf5(path):
        with require("h5py").File(path, "r") as file:
            version, text = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
        return ".h5", version.decode() if isinstance(version, bytes) else str(version), text and json.loads(text)
    if path.is_dir() or zipfile.is_zipfile(path):
        root = path if path.is_dir() else zipfile.Path(path)
        metadata, config = (json.loads((root / name).read_bytes()) for name in ("metadata.json", "config.json"))
        return ".keras", str(metadata.get("keras_version", "3")), config
    config = json.loads(path.read_bytes())
    if isinstance(config, str):  # `json.dump(model.to_json(), file)` is a common way to save it.
        config = json.loads(config)
    return ".json", str(config.get("keras_version", "3")), config  # Only Keras 2 writes its version here.


def _layers_with_code(config: Any) -> Iterator[str]:
    """A Lambda stores its function, its output shape and its mask as code. Keras 3 does so for any layer's argument."""
    if isinstance(config, dict) and isinstance(settings := config.get("config"), dict):
        kinds = [value for key, value in settings.items() if key.endswith("_type")]
        kinds += [value.get("class_name") for value in settings.values() if isinstance(value, dict)]
        if (
            "lambda" in kinds
            or "__lambda__" in kinds
            or (config.get("class_name") == "Lambda" and "__lambda__" in str(settings))
        ):
            yield repr(settings.get("name"))
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _layers_with_code(child)


def _package_for(path: Path, version: str) -> str:
    file_is_new, installed_is_new = (not text.startswith(("1.", "2")) for text in (version, _installed("keras")))
    if file_is_new == installed_is_new:
        return "keras"
    if file_is_new:
        raise CtpadError(
            f"{path} is a Keras {version} file, which needs TensorFlow 2.16 or later. Run: pip install -U tensorflow"
        )
    if importlib.util.find_spec("tf_keras") is None:
        release = ".".join(_installed("tensorflow").split(".")[:2]) or "2"
        raise CtpadError(
            f"{path} is a Keras {version} file, which needs tf_keras (it is our `keras2` extra). "
            f'Run: pip install "tf_keras=={release}.*"'
        )
    return "tf_keras"


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # Nightly builds have other names.
        return ""
