"""Loading weights from a file of their own into a Keras model, which they must fit exactly."""

from __future__ import annotations

import io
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

_FOR_TRAINING = re.compile(r"(?i)optimizer|metric")
Shapes = dict[str, tuple[int, ...]]


def load_weights(model: Any, path: Path, is_keras_3: bool) -> None:
    prefix = weights_prefix(path)
    if prefix and is_keras_3:
        raise CtpadError(f"{path} is a checkpoint of Keras 2, and an architecture from Keras 3 needs a .weights.h5")
    try:
        stored = _load_checkpoint(model, prefix) if prefix else _load_file(model, path)
    except Exception as error:
        raise CtpadError(f"the weights in {path} do not fit this architecture: {summary(error)}") from error
    # Keras says nothing if the file has more layers than the model, as when the architecture is an older one.
    weights = {name: shape for name, shape in stored.items() if shape and not _FOR_TRAINING.search(name)}
    if spare := Counter(weights.values()) - Counter(tuple(variable.shape) for variable in model.variables):
        raise CtpadError(
            f"the weights in {path} do not fit this architecture: it has no layer for {spare.total()} of their arrays, "
            f"such as one of the shape {list(next(iter(spare)))}"
        )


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
    with named_for_keras(path, suffix) as name:
        model.load_weights(name)
    return shapes
