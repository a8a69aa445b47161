"""The hook for the stock `python -m tf2onnx.convert --extra ctpad:1`."""

from __future__ import annotations

import sys
from types import TracebackType

from tf2onnx_ctpad.errors import CtpadError, printable
from tf2onnx_ctpad_handlers.plugin import register


def attach() -> None:
    """Register the handlers, and report a `CtpadError` as our own command does, with one message and exit code 2."""
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, CtpadError):
            previous(kind, error, traceback)
            return
        print(f"tf2onnx-ctpad: error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2)

    sys.excepthook = report
    register()
