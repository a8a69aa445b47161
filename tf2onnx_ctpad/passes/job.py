"""What one round of the passes was asked for, and what they tell each other."""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass, field

from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.targets import Feature, Target


class Goal(enum.Flag):
    """How much of the model may be changed."""

    FIX = enum.auto()  # Only the transposed convolutions, and the nodes that a runtime gets wrong.
    FIX_AND_FOLD = enum.auto()  # Every node may change, and a second run must change nothing.
    CONVERT = enum.auto()  # Every node may change.


@dataclass
class Job:
    """Layers are keyed by their `identity`."""

    goal: Goal
    match: str = "ort"
    folded_nodes: Counter[tuple[str, str]] = field(default_factory=Counter)
    respelled: set[tuple[str, str]] = field(default_factory=set)  # These had `auto_pad` or `output_shape`.
    was_misinferred: bool = False  # For one of those, ONNX infers another size than runtimes give.


@dataclass(kw_only=True)
class Lowering(Job):
    """Only the passes of the last stage get this, and with it the target."""

    target: Target
    strategy: str | None = None  # The user's choice, which overrides the target's.
    stream: int | None = None  # The steps of each call, if the model is to be made a streaming one.
    is_for_float16: bool = False  # The float16 rewrite will follow.
    adds_centring: bool = False  # Its layer normalisations are new, or were written for the GPU alone.
    outcomes: list[LayerOutcome] = field(default_factory=list)

    @property
    def strategies(self) -> tuple[str, ...]:
        return (self.strategy,) if self.strategy else self.target.strategies

    def has(self, feature: Feature) -> bool:
        return self.target.has(feature)
