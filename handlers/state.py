"""What one conversion's patches, patterns and handlers tell each other."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tf2onnx_ctpad.graph.nodes import Shape
from tf2onnx_ctpad.graph.weights import WeightStore
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.compatibility import moved
from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues

if TYPE_CHECKING:
    from tf2onnx_ctpad_handlers.idioms.conv_transpose import LayerPlan


@dataclass
class Conversion:
    is_our_call: bool = False  # and not a stock call, which at most has our opset
    is_strict: bool = False  # a node that fails to convert is an error, where stock's Python API carries on
    state_as_io: bool = False
    pinned_shapes: Mapping[str, Shape] = field(default_factory=dict)  # of a TFLite model's inputs
    frozen: FrozenValues = field(default_factory=FrozenValues)
    weights: WeightStore | None = None  # only in our own calls, since a stock caller may look at its graph's tensors
    tflite_path: str | None = None
    ops_of_the_user: set[str] = field(default_factory=set)  # their own handlers convert these, so patterns keep off
    bfloat16_layers: set[str] = field(default_factory=set)
    plans: WeakKeyDictionary[Node, LayerPlan] = field(default_factory=WeakKeyDictionary)
    subgraph_seeds: Iterator[int] = field(default_factory=lambda: iter(partial(random.Random(0).getrandbits, 24), None))
    has_matched_idioms: bool = False


running: ContextVar[Conversion | None] = ContextVar("ctpad_conversion", default=None)


@contextmanager
def our_call(conversion: Conversion) -> Iterator[Conversion]:
    conversion.is_our_call = True
    token = running.set(conversion)
    try:
        yield conversion
    finally:
        running.reset(token)


def of_our_call() -> Conversion | None:
    conversion = running.get()
    return conversion if conversion and conversion.is_our_call else None


def begin_reading() -> Conversion:
    """Our own calls bring their state. A stock call gets its own here, where we first see it."""
    conversion = of_our_call() or Conversion()
    running.set(conversion)
    return conversion


def current() -> Conversion:
    conversion = running.get()
    if conversion is None:
        raise moved("it converts a graph that we did not see it read")
    return conversion
