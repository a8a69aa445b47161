"""Loading a Keras file with the Keras that wrote it, and with the user's own layers."""

from __future__ import annotations

import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.load.keras_headers import KerasHeader, read_header
from tf2onnx_ctpad.load.keras_weights import load_weights
from tf2onnx_ctpad.load.plain_paths import named_for_keras
from tf2onnx_ctpad.load.spec import SourceOptions
from tf2onnx_ctpad.load.user_code import run_imports

# Each Keras has its own ways to say that it lacks an object. The group is the name of that object.
_UNKNOWN = re.compile(
    r"(?:Unknown [a-z ]+(?:: |'\{.*?'config': |(?='\w))"
    r"|Could not locate \w+ "
    r"|Could not interpret \w+ function identifier: "
    r"|(?<=\bname )(?='))"  # This is the NameError of a Lambda layer.
    r"'?([\w.>]*\w)"
)


def load(path: Path, options: SourceOptions) -> Any:
    header = read_header(path, options)
    keras = importlib.import_module(header.package)
    with _in_place_of_keras_3(keras) if options.imports and header.package == "tf_keras" else nullcontext():
        names = run_imports(options.imports or ())
        try:
            model = _load(keras, path, header, _offered(names, header.config), options.trust_model)
        except Exception as error:
            if unknown := _UNKNOWN.findall(f"{error} {error.__cause__ or error.__context__}"):
                raise _missing_code(path, unknown[-1], options) from error
            raise
        if options.weights:
            load_weights(model, Path(options.weights), is_keras_3=hasattr(keras, "ops"))
    return model


def _missing_code(path: Path, name: str, options: SourceOptions) -> CtpadError:
    if options.imports:
        advice = f"Nor is it in {', '.join(options.imports)}: add another --import"
    else:
        advice = "Add --import FILE, with the Python file that defines it. In Python, load it with custom_objects"
    return CtpadError(f"{path} uses the custom layer or function {name!r}, whose code is not in the file. {advice}")


def _offered(names: dict[str, Any], config: Any) -> dict[str, Any]:
    """Return the user's objects, also under the names such as "package>Layer" by which the file knows them."""
    own = {
        name: value
        for name, value in names.items()
        if inspect.ismodule(value) or not str(getattr(value, "__module__", "")).startswith(("keras.", "tf_keras."))
    }
    registered = re.findall(r'"([^"]*>(\w+))"', json.dumps(config))
    return own | {full: own[name] for full, name in registered if name in own}


def _load(keras: Any, path: Path, header: KerasHeader, objects: dict[str, Any], trust_model: bool) -> Any:
    is_keras_3 = hasattr(keras, "ops")
    # Keras runs a Lambda layer's code among this module's globals, which in Keras 3 lack even `tf`.
    shared = vars(sys.modules["keras.src.utils.python_utils" if is_keras_3 else keras.layers.Lambda.__module__])
    shared.update({"tf": tf, "keras": keras} | objects | shared)
    lookups = {name: value for name, value in objects.items() if callable(value)}
    # Keras 2 writes a custom activation into an .h5 file in a form that it cannot read itself.
    is_old_hdf5 = header.suffix == ".h5" and not is_keras_3
    config = json.loads(json.dumps(header.config), object_hook=_function_by_name if is_old_hdf5 else None)
    if header.suffix == ".json" or (is_old_hdf5 and '"class_name": "function"' in json.dumps(header.config)):
        with _unsafe_mode(keras) if trust_model else nullcontext():
            model = keras.models.model_from_json(json.dumps(config), custom_objects=lookups)
        if is_old_hdf5:
            load_weights(model, path, is_keras_3)
        return model
    load_model = keras.models.load_model
    trust = {"safe_mode": False} if trust_model and "safe_mode" in inspect.signature(load_model).parameters else {}
    with named_for_keras(path, header.suffix) as name:
        return load_model(name, lookups, compile=False, **trust)  # Losses and optimisers are unused, and often custom.


def _function_by_name(entry: dict[str, Any]) -> Any:
    return entry["config"] if entry.get("class_name") == "function" else entry


def _unsafe_mode(keras: Any) -> Any:
    return importlib.import_module(f"{keras.__name__}.src.saving.serialization_lib").SafeModeScope(False)


@contextmanager
def _in_place_of_keras_3(keras: Any) -> Iterator[None]:
    """Let `keras` and `tf.keras` mean Keras 2, as they did when the user's code and file were written."""
    parts = {name.removeprefix("tf_keras"): module for name, module in sys.modules.items() if _is_public(name)}
    aliases = {package + part: module for package in ("keras", "tensorflow.keras") for part, module in parts.items()}
    before = {name: sys.modules[name] for name in aliases if name in sys.modules}
    sys.modules.update(aliases)
    try:
        with mock.patch.dict(vars(tf), keras=keras):
            yield
    finally:
        for name in aliases:
            del sys.modules[name]
        sys.modules.update(before)


def _is_public(module: str) -> bool:
    return module.partition(".")[0] == "tf_keras" and not module.startswith(("tf_keras.src", "tf_keras.api"))
