"""All the code that touches tf2onnx's internals. It installs as `tf2onnx_ctpad_handlers`, and is not public API."""

from typing import Any

# tf2onnx has no type annotations, so these names only say what a value is.
Graph = Any
Node = Any
