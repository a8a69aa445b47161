"""Loading weights from a file of their own into a Keras model, which they must fit exactly."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.load.plain_paths import named_for_keras, without_wildcards
from tf2onnx_ctpad.load.spec import weights_prefix

Shapes = dict[str, tuple[int, ...]]


def has_early_layout(version: str) -> bool:
    """These releases put the weights of a .keras file in groups that later ones do not look for."""
    return version.startswith(("2.12.", "2.13.", "2.14."))


def load_weights(model: Any, path: Path) -> None:
    prefix = weights_prefix(path)
    if path.is_dir() and not prefix:
        raise CtpadError(f"{path} is a folder, and not one file of weights. Name that with --weights")
    if prefix and _is_keras_3(model):
        raise CtpadError(f"{path} is a checkpoint of Keras 2, and an architecture from Keras 3 needs a .weights.h5")
    try:
        stored = _load_checkpoint(model, prefix) if prefix else _load_file(model, path)
    except Exception as error:
        raise CtpadError(f"the weights in {path} do not fit this architecture: {summary(error)}") from error
    # Keras says nothing if the file has more layers than the model, as when the architecture is an older one.
    weights = {name: shape for name, shape in stored.items() if shape and not _is_for_training(name)}
    if spare := Counter(weights.values()) - Counter(tuple(variable.shape) for variable in model.variables):
        raise CtpadError(
            f"the weights in {path} do not fit this architecture: it has no layer for {spare.total()} of their arrays, "
            f"such as one of the shape {list(next(iter(spare)))}"
        )


def _is_keras_3(model: Any) -> bool:
    return hasattr(model, "stateless_call")


def _is_for_training(name: str) -> bool:
    """A layer's group is named after its class or its attribute, which may be a symmetric_conv."""
    return bool(re.search(r"(?i)optimizer|(?<![a-z])metric", re.sub(r"(layers|_dependencies)/[^/]+", "", name)))


def _load_checkpoint(model: Any, prefix: Path) -> Shapes:
    with without_wildcards(prefix) as name:
        # Without the assertion, weights that the checkpoint lacks would keep their random values.
        model.load_weights(name).assert_existing_objects_matched().expect_partial()
        return {key: tuple(shape) for key, shape in tf.train.list_variables(name)}


def _load_file(model: Any, path: Path) -> Shapes:
    is_zip = zipfile.is_zipfile(path)
    shapes: Shapes = {}
    with h5py.File(io.BytesIO(zipfile.Path(path, "model.weights.h5").read_bytes()) if is_zip else path, "r") as file:
        suffix = ".keras" if is_zip else ".weights.h5" if "vars" in file or "layers" in file else ".h5"
        if suffix != ".h5":  # Keras itself counts the layers of that older format.
            file.visititems(lambda name, item: shapes.update({name: getattr(item, "shape", ())}))
        version = (
            json.loads(zipfile.Path(path, "metadata.json").read_bytes()).get("keras_version", "") if is_zip else ""
        )
        if has_early_layout(version) or "_layer_checkpoint_dependencies" in file:
            if is_zip and zipfile.Path(path, "assets/").exists():
                raise ValueError(f"it has a vocabulary, which only Keras {version} reads")
            if _load_early_layout(model, file, set()) < len(model.weights):
                raise ValueError("some of its layers have none there")
            return shapes
    with named_for_keras(path, suffix) as name:
        model.load_weights(name)
    return shapes


def _load_early_layout(layer: Any, group: Any, visited: set[int]) -> int:
    """Return how many arrays were loaded. Each attribute has a group, and in it each layer is named after its class.

    The numbers behind those names have gaps, so only their order counts.
    """
    visited.add(id(layer))
    own = group.get("vars", {})
    layer.load_own_variables({name: array[()] for name, array in own.items()})
    count = len(own)
    for name in sorted(name for name in group if name != "vars" and not _is_for_training(name)):
        child = layer.layers if name == "_layer_checkpoint_dependencies" else getattr(layer, name, ())
        if hasattr(child, "load_own_variables"):
            count += _load_early_layout(child, group[name], visited)
            continue
        keys = sorted(group[name], key=lambda key: (len(key), key))
        for member in child.values() if isinstance(child, dict) else child:
            kind = type(member).__name__.replace("_", "").lower()
            key = next((key for key in keys if re.sub(r"_\d+$|_", "", key) == kind), None)
            if key and id(member) not in visited:
                keys.remove(key)
                count += _load_early_layout(member, group[name][key], visited)
    return count
