"""What one conversion's patches, idioms and handlers tell each other."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tf2onnx_ctpad.ir.nodes import Shape
from tf2onnx_ctpad.ir.weights import WeightStore
from tf2onnx_ctpad.targets import CUDA, Target
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.compatibility import moved
from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues

if TYPE_CHECKING:
    from tf2onnx_ctpad_handlers.matching.context import Match


@dataclass
class Conversion:
    is_our_call: bool = False  # Otherwise it is a call of stock's that has our opset.
    is_strict: bool = False  # A node that fails to convert is then an error. Stock's Python API would carry on.
    state_as_io: bool = False
    target: Target = CUDA  # Only a call of stock's has one here, and only the pipeline reads it.
    pinned_shapes: Mapping[str, Shape] = field(default_factory=dict)  # These are for a TFLite model's inputs.
    frozen: FrozenValues = field(default_factory=FrozenValues)
    weights: WeightStore | None = None  # Only our calls have one, since a caller of stock may read its graph.
    tflite_path: str | None = None
    ops_of_the_user: set[str] = field(default_factory=set)  # The user's own handlers convert these.
    bfloat16_layers: set[str] = field(default_factory=set)
    matches: WeakKeyDictionary[Node, Match] = field(default_factory=WeakKeyDictionary)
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
    """Return the conversion's state. Our own calls bring theirs, and a call of stock's gets a new one here."""
    conversion = of_our_call() or Conversion()
    running.set(conversion)
    return conversion


def current() -> Conversion:
    conversion = running.get()
    if conversion is None:
        raise moved("it converts a graph that we did not see it read")
    return conversion
