"""Our part in the stock `python -m tf2onnx.convert --extra ctpad:1`."""

from __future__ import annotations

import sys
from types import TracebackType

from tf2onnx_ctpad.errors import CtpadError, printable
from tf2onnx_ctpad_handlers.plugin import register


def attach() -> None:
    """Register the handlers, and end on one of our errors as our own command does: one message and exit 2."""
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, CtpadError):
            previous(kind, error, traceback)
            return
        print(f"tf2onnx-ctpad: error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2)

    sys.excepthook = report
    register()
