"""Models whose architecture is in a package's code, such as StarDist's. The user's `build_model` makes those."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.load.user_code import as_a_script

BUILDER = "build_model"


def _config_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_of_a_package(folder: Path) -> bool:
    return not _config_in(folder).keys().isdisjoint({"n_rays", "unet_n_depth"})


def advice_for(path: Path) -> str:
    """Say how to build the model of a folder or of a file of weights."""
    if path.is_file() and is_of_a_package(path.parent):
        return f"{path} is only a part of a model. Give its whole folder. {advice_for(path.parent)}"
    config = _config_in(path)
    if "n_rays" in config:
        owner, package, kind = "StarDist", "stardist", f"StarDist{config.get('n_dim', 2)}D"
    elif "unet_n_depth" in config:
        owner, package, kind = "CSBDeep", *(("n2v", "N2V") if "n2v_perc_pix" in config else ("csbdeep", "CARE"))
    else:
        given = "folder" if path.is_dir() else ""
        return (
            f"{path} holds no architecture that Keras can read. Define `def {BUILDER}({given})` in a Python file, to "
            f"return the Keras model{' with its weights' * bool(given)}, and add --import FILE"
        )
    return (
        f"{path} is a {owner} folder, whose architecture is in that package's code. Put this in build.py, and add "
        f"--import build.py: `from {package}.models import {kind}; "
        f"{BUILDER} = lambda folder: {kind}(None, folder).keras_model`"
    )


def built(path: Path, names: Mapping[str, Any], has_weights: bool) -> tuple[Any, bool]:
    """Return the model, and whether its weights are still to be loaded, as they are if the function takes no path."""
    if not callable(function := names.get(BUILDER)):
        raise CtpadError(advice_for(path))
    parameters = inspect.signature(function).parameters.values()
    takes_path = any(item.default is item.empty and item.kind <= item.POSITIONAL_OR_KEYWORD for item in parameters)
    model = _called(function, [str(path)] * takes_path)
    if takes_path and not has_weights:  # StarDist only warns if its folder has none.
        for own, again in zip(model.weights, _called(function, [str(path)]).weights, strict=False):
            if own.numpy().tobytes() != again.numpy().tobytes():
                raise CtpadError(
                    f"{BUILDER} gives other weights at each call, so it has not loaded them all from {path}. "
                    "Let it load them, or name their file with --weights"
                )
    return model, not takes_path


def _called(function: Any, arguments: list[str]) -> Any:
    try:
        with as_a_script(BUILDER):
            model = function(*arguments)
    except Exception as error:
        raise CtpadError(f"{BUILDER} failed: {type(error).__name__}: {summary(error)}") from error
    if not hasattr(model, "layers"):
        raise CtpadError(f"{BUILDER} must return a Keras model, not a {type(model).__name__}")
    return model
