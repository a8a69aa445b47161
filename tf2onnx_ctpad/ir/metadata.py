"""What we store in a model's metadata. Each entry is a JSON object with a version."""

from __future__ import annotations

import json
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad.errors import CtpadError


class UnreadableEntry(CtpadError):
    def __init__(self, key: str, reason: str = "it is damaged") -> None:
        super().__init__(f"the model's metadata entry {key!r} cannot be read: {reason}")


def read_entry(model: ModelProto, key: str, version: int) -> dict[str, Any] | None:
    text = next((item.value for item in model.metadata_props if item.key == key), None)
    if text is None:
        return None
    try:
        entry = dict(json.loads(text))
        is_later = entry["version"] > version
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnreadableEntry(key) from error
    if is_later:
        raise UnreadableEntry(key, f"it has version {entry['version']}, so upgrade tf2onnx-ctpad")
    return entry


def write_entry(model: ModelProto, key: str, version: int, **fields: Any) -> None:
    item = next((item for item in model.metadata_props if item.key == key), None) or model.metadata_props.add(key=key)
    item.value = json.dumps({"version": version, **fields})
