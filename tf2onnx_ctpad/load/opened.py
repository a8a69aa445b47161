"""A TensorFlow model that is ready both to convert and to run."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph


@dataclass(frozen=True)
class OpenedSource:
    frozen: FrozenGraph
    # This runs the model as it was loaded wherever that is possible, so that a fault in freezing cannot hide.
    runnable: Callable[[], Runnable]
    fixed: Mapping[str, Any] = field(default_factory=dict)  # These inputs have become constants.
    for_inference: Mapping[str, bool | int] = field(default_factory=dict)  # These values of switches turn training off.


def flags_for_inference(values: Mapping[str, bool | int], fixed: Mapping[str, Any]) -> str:
    """Return the flags for those switches that are not `fixed` at these values."""
    pairs = [
        f"{name.removesuffix(':0')}={json.dumps(value)}" for name, value in values.items() if fixed.get(name) != value
    ]
    return shlex.join(word for pair in pairs for word in ("--value", pair))
