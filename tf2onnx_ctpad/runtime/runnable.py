"""What `check` needs from anything that computes: a TensorFlow model, an ONNX model or a stored bundle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf2onnx_ctpad.graph.nodes import Array, Shape

Feed = dict[str, Array]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    optional: bool = False
    symbols: tuple[str, ...] = ()  # the model's names for its dynamic sizes, where it has them

    @property
    def is_flag(self) -> bool:
        """Such as `training`."""
        return self.shape == () and self.dtype == bool

    def describe(self) -> str:
        sizes = (
            "any shape" if self.shape is None else f"[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
        )
        return f"{self.name} ({self.dtype}, {sizes})"


@dataclass(frozen=True)
class LayerTrace:
    """One transposed convolution's values in one run."""

    names: tuple[str, ...]  # the layer's own name, then any other that a converter may have given it
    data: Array
    # Its output, then the results of the crop, bias and normalisation that follow: converters fold these differently.
    results: tuple[Array, ...]


@dataclass(frozen=True)
class PlacedNode:
    name: str
    op: str
    provider: str


@dataclass(frozen=True)
class Runnable:
    engine: str
    inputs: Sequence[InputSpec]
    outputs: Sequence[str]
    run: Callable[[Feed], list[Array]]
    trace: Callable[[Feed], list[LayerTrace]] = lambda feed: []
    placement: Callable[[Feed], list[PlacedNode]] = lambda feed: []


def follow(start: str, next_steps: dict[str, list[str]], limit: int = 6) -> list[str]:
    """`start`, and the values after it for as long as there is exactly one next step."""
    chain = [start]
    while len(chain) <= limit and len(next_steps.get(chain[-1], ())) == 1:
        chain += next_steps[chain[-1]]
    return chain
