"""Every pattern, in order. Each edits one of tf2onnx's graphs, and returns whether it changed anything."""

from __future__ import annotations

from collections.abc import Callable

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.idioms import (
    conv_transpose,
    dense,
    dilated,
    gelu,
    loop_limits,
    normalisation,
    proved_constants,
    repeats,
    reshape,
    scaled_resize,
    sign_bit,
    trims,
    unit_axes,
)
from tf2onnx_ctpad_handlers.patches import tflite_ops
from tf2onnx_ctpad_handlers.state import Conversion

Pattern = Callable[[Graph, Conversion], bool]

# Before TFLite's ops become TensorFlow's.
TFLITE_PATTERNS: list[Pattern] = [
    tflite_ops.respell_layers,
    tflite_ops.separate_unit_clips,
    tflite_ops.flatten_before_dense,
    tflite_ops.respell_gelu,
]

# After stock's own rewriters, and before any node is converted.
PATTERNS: list[Pattern] = [
    proved_constants.fold_proved_sizes,
    loop_limits.separate_loop_limits,
    unit_axes.respell_unit_axes,
    gelu.find_gelu,
    sign_bit.find_sign_bits,
    trims.find_trims,  # while the layers before them still have their sizes
    conv_transpose.plan_layers,
    dilated.collapse_dilations,
    scaled_resize.prove_resize_factors,
    dense.drop_flattening,
    normalisation.find_normalisations,
    repeats.find_repeats,
    reshape.fix_reshape_targets,  # last, since it leaves targets in the spelling of ONNX
]
