"""A model's state: the inputs `state.NAME`, each with an output `state.NAME.next` and a first value.

The inputs are required, and their first values are in the metadata. Files from release 0.3.0 and earlier have those as
the inputs' defaults, which a plain session uses in every call and TensorRT takes for constants.

The entry has, under `inputs`, each one's `dtype`, `shape` and, unless it is all zeros, its bytes in `base64`.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from tf2onnx_ctpad.common.constants import STATE_PREFIX, STATE_SUFFIX
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.metadata import UnreadableEntry, read_entry, write_entry
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, keep_only
from tf2onnx_ctpad.ir.storage import ModelLike, load

KEY = "tf2onnx_ctpad.state"
_VERSION = 1


def first_state(model: ModelLike) -> dict[str, Array]:
    """Return the value of each `state.NAME` input for the first call. It is empty for a model without state."""
    loaded = load(model)
    with blaming_damage(loaded.proto):
        return first_values(loaded)


def first_values(loaded: OnnxModel) -> dict[str, Array]:
    return _stored_apart(loaded.proto) | {tensor.name: _value_of(loaded, tensor) for tensor in defaults(loaded.proto)}


def state_of(model: ModelProto) -> dict[str, str]:
    """Return, for each input that is state, the output that gives its next value."""
    known = {*_stored_apart(model), *(tensor.name for tensor in defaults(model))}
    return {name: name + STATE_SUFFIX for name in _paired_inputs(model) if name in known}


def defaults(model: ModelProto) -> list[TensorProto]:
    names = set(_paired_inputs(model))
    return [tensor for tensor in model.graph.initializer if tensor.name in names]


def with_defaults(loaded: OnnxModel) -> OnnxModel:
    """Return the model in a form that runs without being fed its state."""
    values = _stored_apart(loaded.proto)
    if not values:
        return loaded
    result = loaded.copy()
    result.proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in values.items())
    result.proto.ir_version = max(result.proto.ir_version, 4)  # Before that, a default is a constant.
    return result


def store_first_values(model: ModelProto, values: Mapping[str, Array]) -> None:
    """Put the first values in the metadata, and drop them as defaults."""
    if values:
        write_entry(model, KEY, _VERSION, inputs={name: _encoded(values[name]) for name in sorted(values)})
        keep_only(model.graph.initializer, lambda tensor: tensor.name not in values)


def _paired_inputs(model: ModelProto) -> list[str]:
    outputs = {value.name for value in model.graph.output}
    names = (value.name for value in model.graph.input)
    return [name for name in names if name.startswith(STATE_PREFIX) and name + STATE_SUFFIX in outputs]


def _stored_apart(model: ModelProto) -> dict[str, Array]:
    entry = read_entry(model, KEY, _VERSION)
    if entry is None:
        return {}
    plain = set(_paired_inputs(model)) - {tensor.name for tensor in defaults(model)}
    try:
        return {name: _decoded(fields) for name, fields in entry["inputs"].items() if name in plain}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UnreadableEntry(KEY) from error


def _encoded(value: Array) -> dict[str, Any]:
    if value.dtype == object:
        raise CtpadError("state that holds strings cannot be converted. --no-state-as-io freezes it")
    fields = {"dtype": value.dtype.name, "shape": list(value.shape)}
    return fields | {"base64": base64.b64encode(value.tobytes()).decode()} if value.any() else fields


def _decoded(fields: dict[str, Any]) -> Array:
    if "base64" not in fields:
        return np.zeros(fields["shape"], fields["dtype"])
    return np.frombuffer(base64.b64decode(fields["base64"]), fields["dtype"]).reshape(fields["shape"]).copy()


def _value_of(loaded: OnnxModel, tensor: TensorProto) -> Array:
    if (value := loaded.read(tensor)) is None:
        raise CtpadError(f"the first value of {tensor.name!r} is external data. Give the model's path")
    return value
