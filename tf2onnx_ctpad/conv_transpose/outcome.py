"""The record of how one layer was rewritten."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerOutcome:
    name: str
    place: str
    pads: list[int] | None  # Effective pads in ONNX's order. Negative ones extend. None if known only at run time.
    asked: str  # The name of the strategy that was asked for.
    applied: str
    form: str  # The `Strategy.form` of the applied strategy.
    refusal: str | None = None  # Why the strategy that was asked for cannot take the layer.
    was_rewritten: bool = True
    has_slice: bool = False
    has_output_padding: bool = False
    is_extended: bool = False
    grown_kernel: tuple[int, ...] | None = None
    folded_nodes: int = 0

    @property
    def was_changed(self) -> bool:
        return self.was_rewritten or bool(self.folded_nodes or self.refusal)
