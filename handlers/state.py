"""What one of our own calls tells the hooks, and what they report back."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from tf2onnx_ctpad.passes.pipeline import Outcome


@dataclass
class Conversion:
    strategy: str = "crop"
    continue_on_error: bool = False
    outcomes: list[Outcome] | None = None  # set once the pass has run


# None inside a stock call that merely has our opset.
current: ContextVar[Conversion | None] = ContextVar("ctpad_conversion", default=None)
