"""TensorFlow transposed convolutions in ONNX that are right and stay on the GPU.

The names in `__all__` are the public API. Each is imported on first use, so that importing the package is instant.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf2onnx_ctpad import convert
    from tf2onnx_ctpad.accuracy.checking import check
    from tf2onnx_ctpad.accuracy.report import CheckReport
    from tf2onnx_ctpad.auditing import AuditReport, audit
    from tf2onnx_ctpad.errors import CtpadError, CtpadWarning, LayerError
    from tf2onnx_ctpad.kernel.build import kernel_library
    from tf2onnx_ctpad.plugin import register
    from tf2onnx_ctpad.repair import fix
    from tf2onnx_ctpad.runtime import session

__version__ = "0.1.0"
__all__ = [
    "AuditReport",
    "CheckReport",
    "CtpadError",
    "CtpadWarning",
    "LayerError",
    "audit",
    "check",
    "convert",
    "fix",
    "kernel_library",
    "register",
    "session",
]

_HOMES = {
    "AuditReport": "auditing",
    "CheckReport": "accuracy.report",
    "CtpadError": "errors",
    "CtpadWarning": "errors",
    "LayerError": "errors",
    "audit": "auditing",
    "check": "accuracy.checking",
    "fix": "repair",
    "kernel_library": "kernel.build",
    "register": "plugin",
    "session": "runtime",
}


def __getattr__(name: str) -> Any:
    if name == "convert":
        return importlib.import_module(f"{__name__}.convert")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
