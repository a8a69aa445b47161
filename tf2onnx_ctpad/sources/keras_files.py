"""Loading `.keras` and `.h5` files with the Keras that wrote them, and explaining the ones that cannot load."""

from __future__ import annotations

import importlib
import inspect
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError

_IN_PYTHON = "then call tf2onnx_ctpad.convert.from_keras(model)"


def load(path: Path, trust_model: bool) -> Any:
    is_hdf5 = path.is_file() and h5py.is_hdf5(path)
    version, config = _describe_hdf5(path) if is_hdf5 else _describe_archive(path)
    # Keras 2 has no safe mode for .h5, so we look for stored code ourselves.
    if not trust_model and (names := list(_lambda_layers(config))):
        raise CtpadError(
            f"{path} has a Lambda layer ({', '.join(names)}), whose Python code would run when it is loaded. "
            "If you trust the file, add --trust-model; or export a SavedModel and convert that"
        )
    load_model = _keras_for(path, version).models.load_model
    options = {"safe_mode": False} if trust_model and "safe_mode" in inspect.signature(load_model).parameters else {}
    with _named_for_keras(path, ".h5" if is_hdf5 else ".keras") as name:
        try:
            return load_model(name, compile=False, **options)  # Losses and optimisers are unused, and often custom.
        except (TypeError, ValueError) as error:
            unknown = re.search(r"(?:Unknown [a-z ]+: |Could not locate \w+ )'?([\w.>]+\w)", str(error))
            if unknown is None:
                raise
            raise CtpadError(
                f"{path} uses the custom layer or function {unknown[1]!r}, whose code is not in the file. "
                f"Load it in Python with custom_objects, {_IN_PYTHON}"
            ) from error


def _describe_hdf5(path: Path) -> tuple[str, Any]:
    with h5py.File(path, "r") as file:
        version, config = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
    if config is None:
        raise CtpadError(
            f"{path} holds only weights, with no architecture. Build the model, load_weights, {_IN_PYTHON}"
        )
    return version.decode() if isinstance(version, bytes) else str(version), json.loads(config)


def _describe_archive(path: Path) -> tuple[str, Any]:
    root = path if path.is_dir() else zipfile.Path(path)
    metadata, config = (json.loads((root / name).read_bytes()) for name in ("metadata.json", "config.json"))
    return str(metadata.get("keras_version", "3")), config


def _lambda_layers(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and config.get("class_name") == "Lambda":
        settings = config.get("config", {})
        if "lambda" in (settings.get("function_type"), settings.get("output_shape_type")) or "__lambda__" in str(
            settings
        ):
            yield repr(settings.get("name"))
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _lambda_layers(child)


def _keras_for(path: Path, version: str) -> Any:
    keras = importlib.import_module("keras")
    file_is_new, installed_is_new = (int(text.split(".")[0]) >= 3 for text in (version, keras.__version__))
    if file_is_new == installed_is_new:
        return keras
    if file_is_new:
        raise CtpadError(
            f"{path} is a Keras {version} file, which needs TensorFlow 2.16 or later. Run: pip install -U tensorflow"
        )
    try:
        return importlib.import_module("tf_keras")
    except ImportError:
        release = ".".join(tf.__version__.split(".")[:2])
        raise CtpadError(
            f'{path} is a Keras {version} file, which needs tf_keras. Run: pip install "tf_keras=={release}.*"'
        ) from None


@contextmanager
def _named_for_keras(path: Path, suffix: str) -> Iterator[str]:
    """Yield the file, or a copy that ends in `suffix`, since Keras picks its reader by the exact extension."""
    if path.is_dir() or path.suffix == suffix:
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield str(shutil.copyfile(path, Path(folder, f"model{suffix}")))
