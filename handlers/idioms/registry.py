"""Every idiom, in the order in which they are matched. That is after stock's rewriters, and before any handler."""

from __future__ import annotations

import importlib

from tf2onnx_ctpad_handlers.matching.context import Idiom

_FILES = [
    "proved_constants",
    "loop_limits",
    "list_writes",
    "unit_axes",
    "gelu",
    "sign_bit",
    "trims",
    "conv_transpose",
    "dilated",
    "scaled_resize",
    "dense",
    "normalisation",
    "repeats",
    "pixel_shuffle",
    "symmetric_pad",
    "patches",
    "cudnn",
    "whole_sequences",
    "uniform_rows",
]
IDIOMS: list[Idiom] = [importlib.import_module(f"{__package__}.{name}").IDIOM for name in _FILES]
