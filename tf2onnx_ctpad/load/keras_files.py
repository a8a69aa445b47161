"""Loading a Keras file with the Keras that wrote it, and with the user's own layers."""

from __future__ import annotations

import importlib
import inspect
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.load.keras_headers import KerasHeader, read_header
from tf2onnx_ctpad.load.keras_models import require_tensorflow_backend
from tf2onnx_ctpad.load.keras_weights import has_early_layout, load_weights
from tf2onnx_ctpad.load.lambda_layers import refuse_code, replace_code
from tf2onnx_ctpad.load.model_folders import built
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
    require_tensorflow_backend(keras)
    with _in_place_of_keras_3(keras) if options.imports and header.package == "tf_keras" else nullcontext():
        names = run_imports(options.imports or ())
        if header.config is None:
            model, needs_weights = built(path, names, bool(options.weights))
        else:
            model, needs_weights = _load_or_explain(keras, path, header, _offered(names, header.config), options)
        if options.weights or needs_weights:
            load_weights(model, Path(options.weights or path))
    return model


def _load_or_explain(
    keras: Any, path: Path, header: KerasHeader, objects: dict[str, Any], options: SourceOptions
) -> tuple[Any, bool]:
    # Keras 2 writes a custom activation into an .h5 file in a form that it cannot read itself.
    is_old_hdf5 = header.suffix == ".h5" and header.version.startswith("2")
    config = json.loads(json.dumps(header.config), object_hook=_function_by_name if is_old_hdf5 else None)
    replace_code(config, objects, options.trust_model)
    refuse_code(path, config, options.trust_model, objects)
    try:
        return _load(keras, path, header, config, objects, options.trust_model)
    except CtpadError:
        raise
    except Exception as error:
        if unknown := _UNKNOWN.findall(f"{error} {error.__cause__ or error.__context__}"):
            raise _missing_code(path, unknown[-1], options) from error
        # Keras prints each enclosing layer's whole configuration before the cause.
        *around, cause = str(error).split("Exception encountered: ")
        if not around or not (layer := re.search(r"class '(\w+)' using config=.*?'name': ('.*?')", around[-1])):
            raise CtpadError(f"cannot load {path}: {summary(ValueError(cause) if around else error)}") from error
        raise CtpadError(
            f"Keras {keras.__version__} rejects the {layer[1]} {layer[2]} in {path}: {summary(ValueError(cause))}"
        ) from error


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


def _load(
    keras: Any, path: Path, header: KerasHeader, config: Any, objects: dict[str, Any], trust_model: bool
) -> tuple[Any, bool]:
    """Return the model, and whether the file's weights are still to be loaded."""
    is_keras_3 = hasattr(keras, "ops")
    # Keras runs a Lambda layer's code among this module's globals, which in Keras 3 lack even `tf`.
    shared = vars(sys.modules["keras.src.utils.python_utils" if is_keras_3 else keras.layers.Lambda.__module__])
    shared.update({"tf": tf, "keras": keras} | objects | shared)
    lookups = {name: value for name, value in objects.items() if callable(value)}
    if header.suffix == ".json" or (header.suffix == ".keras" and has_early_layout(header.version)):
        with _unsafe_mode(keras) if trust_model else nullcontext():
            text = json.dumps({key: value for key, value in config.items() if key != "compile_config"})
            return keras.models.model_from_json(text, custom_objects=lookups), True
    load_model = keras.models.load_model
    trust = {"safe_mode": False} if trust_model and "safe_mode" in inspect.signature(load_model).parameters else {}
    is_edited = json.dumps(config) != json.dumps(header.config)
    with _with_config(path, header.suffix, config) if is_edited else named_for_keras(path, header.suffix) as name:
        return load_model(name, lookups, compile=False, **trust), False  # Losses and optimisers are often custom.


@contextmanager
def _with_config(path: Path, suffix: str, config: Any) -> Iterator[str]:
    """Yield a copy of the file that has another architecture."""
    with tempfile.TemporaryDirectory() as folder:
        copy, parts = Path(folder, f"model{suffix}"), Path(folder, "parts")
        if suffix == ".h5":
            with h5py.File(shutil.copyfile(path, copy), "r+") as file:
                file.attrs["model_config"] = json.dumps(config)
        else:
            if path.is_dir():
                shutil.copytree(path, parts, copy_function=shutil.copyfile)
            else:
                shutil.unpack_archive(path, parts, "zip")
            (parts / "config.json").write_text(json.dumps(config))
            Path(shutil.make_archive(str(parts), "zip", parts)).rename(copy)
        yield str(copy)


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
