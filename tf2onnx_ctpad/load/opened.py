"""A TensorFlow model that is ready both to convert and to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph


@dataclass(frozen=True)
class OpenedSource:
    frozen: FrozenGraph
    # This runs the model as it was loaded wherever that is possible, so that a fault in freezing cannot hide.
    runnable: Callable[[], Runnable]
