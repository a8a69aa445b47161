"""What became of one layer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerOutcome:
    name: str
    place: str
    pads: list[int] | None  # effective, in ONNX's order; negative extends; None when known only at run time
    asked: str  # the strategy
    applied: str
    form: str  # the applied strategy's
    refusal: str | None = None  # why the strategy that was asked for cannot take the layer
    was_rewritten: bool = True
    has_slice: bool = False
    has_output_padding: bool = False
    is_extended: bool = False
    grown_kernel: tuple[int, ...] | None = None
    folded_nodes: int = 0
