"""What a run of the pipeline was asked for, and what its passes tell each other."""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass, field

from tf2onnx_ctpad.common.constants import MATCHES
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.strategies.interface import Strategy
from tf2onnx_ctpad.conv_transpose.strategies.registry import BY_TARGET, STRATEGIES, Unchosen
from tf2onnx_ctpad.errors import require_choice
from tf2onnx_ctpad.targets import CUDA, Feature, Target


class Goal(enum.Flag):
    """How much of the model may be changed."""

    FIX = enum.auto()  # Only the transposed convolutions may change.
    FIX_AND_FOLD = enum.auto()  # Every node may change, and a second run must change nothing.
    CONVERT = enum.auto()  # Every node may change.


@dataclass(frozen=True)
class RewriteOptions:
    goal: Goal
    strategy: str = BY_TARGET
    match: str = "ort"
    target: Target = CUDA
    is_target_named: bool = False  # Otherwise `fix` has taken it from the file.
    is_for_float16: bool = False  # The float16 rewrite will follow.

    def __post_init__(self) -> None:
        require_choice("strategy", self.strategy, STRATEGIES)
        require_choice("match", self.match, MATCHES)

    @property
    def strategies(self) -> tuple[str, ...]:
        return self.target.strategies if isinstance(self.strategy, Unchosen) else (self.strategy,)

    def has(self, feature: Feature) -> bool:
        return self.target.has(feature)


@dataclass
class Job:
    """Layers are keyed by their `identity`."""

    options: RewriteOptions
    folded_nodes: Counter[tuple[str, str]] = field(default_factory=Counter)
    respelled: set[tuple[str, str]] = field(default_factory=set)  # These had `auto_pad` or `output_shape`.
    was_misinferred: bool = False  # For one of those, ONNX infers another size than runtimes give.
    # Named strategies for the layers that must not get the one in `options`.
    special_strategies: dict[tuple[str, str], dict[str, Strategy]] = field(default_factory=dict)
    outcomes: list[LayerOutcome] = field(default_factory=list)
