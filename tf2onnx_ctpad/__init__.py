"""Convert TensorFlow segmentation, generative and audio models to ONNX that equals them and stays on the GPU.

The names in `__all__` are the public API. Each is imported on first use, so that importing the package is instant.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf2onnx_ctpad import convert
    from tf2onnx_ctpad.errors import CtpadError, CtpadWarning, LayerError
    from tf2onnx_ctpad.fixing import fix
    from tf2onnx_ctpad.ir.state import first_state
    from tf2onnx_ctpad.kernel.library import kernel_library
    from tf2onnx_ctpad.placement.auditing import AuditReport, audit
    from tf2onnx_ctpad.prediction.predicting import predict
    from tf2onnx_ctpad.runtime.runner import Runner
    from tf2onnx_ctpad.runtime.serving import session
    from tf2onnx_ctpad.validate.check.flow import check
    from tf2onnx_ctpad.validate.check.report import CheckReport
    from tf2onnx_ctpad_handlers.plugin import register

__version__ = "0.4.0"
__all__ = [
    "AuditReport",
    "CheckReport",
    "CtpadError",
    "CtpadWarning",
    "LayerError",
    "Runner",
    "audit",
    "check",
    "convert",
    "first_state",
    "fix",
    "kernel_library",
    "predict",
    "register",
    "session",
]

_HOMES = {
    "AuditReport": ".placement.auditing",
    "CheckReport": ".validate.check.report",
    "CtpadError": ".errors",
    "CtpadWarning": ".errors",
    "LayerError": ".errors",
    "Runner": ".runtime.runner",
    "audit": ".placement.auditing",
    "check": ".validate.check.flow",
    "first_state": ".ir.state",
    "fix": ".fixing",
    "kernel_library": ".kernel.library",
    "predict": ".prediction.predicting",
    "register": "tf2onnx_ctpad_handlers.plugin",
    "session": ".runtime.serving",
}


def __getattr__(name: str) -> Any:
    if name == "convert":
        return importlib.import_module(f"{__name__}.convert")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
