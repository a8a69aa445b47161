"""A TensorFlow model that is ready both to convert and to run."""

from __future__ import annotations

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
