"""Every pattern, in order. Each edits one of tf2onnx's graphs, and returns whether it changed anything."""

from __future__ import annotations

from collections.abc import Callable

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.patterns import bias, layer_plan, tflite
from tf2onnx_ctpad_handlers.state import Conversion

Pattern = Callable[[Graph, Conversion], bool]

# Before TFLite's ops become TensorFlow's.
TFLITE_PATTERNS: list[Pattern] = [
    tflite.respell_layers,
]

# After stock's own rewriters, and before any node is converted.
PATTERNS: list[Pattern] = [
    layer_plan.plan_layers,
    bias.broadcast_computed_biases,
]
