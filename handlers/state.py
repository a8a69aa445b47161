"""What one conversion's patches, patterns and handlers tell each other."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.strategies.registry import DEFAULT
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.compatibility import moved

if TYPE_CHECKING:
    from tf2onnx_ctpad_handlers.patterns.layer_plan import LayerPlan


@dataclass
class Conversion:
    is_our_call: bool = False  # and not a stock call, which at most has our opset
    strategy: str = DEFAULT
    is_strict: bool = False  # a node that fails to convert is an error, where stock's Python API carries on
    tflite_path: str | None = None
    ops_of_the_user: set[str] = field(default_factory=set)  # their own handlers convert these, so patterns keep off
    bfloat16_layers: set[str] = field(default_factory=set)
    plans: WeakKeyDictionary[Node, LayerPlan] = field(default_factory=WeakKeyDictionary)
    outcomes: list[LayerOutcome] | None = None  # set once our passes have run


running: ContextVar[Conversion | None] = ContextVar("ctpad_conversion", default=None)


def begin_reading() -> Conversion:
    """Our own calls bring their state. A stock call gets its own here, where we first see it."""
    conversion = running.get()
    if conversion is None or not conversion.is_our_call:
        conversion = Conversion()
        running.set(conversion)
    return conversion


def current() -> Conversion:
    conversion = running.get()
    if conversion is None:
        raise moved("it converts a graph that we did not see it read")
    return conversion
