"""The record of how one layer was rewritten."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad.ir.scope import MAIN_GRAPH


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


def layer_text(name: str, place: str) -> str:
    return name if place == MAIN_GRAPH else f"{name} (in {place})"


def pads_text(pads: list[int] | None) -> str:
    if pads is None:
        return "at run time"
    if min(pads, default=0) >= 0:
        return str(pads)
    return f"{[max(pad, 0) for pad in pads]}, output longer by {[max(-pad, 0) for pad in pads]}"


def action_text(outcome: LayerOutcome) -> str:
    parts = [outcome.form]
    if outcome.grown_kernel:
        parts.append(f"kernel grown to {'x'.join(map(str, outcome.grown_kernel))}")
    if outcome.has_output_padding:
        parts.append("output_padding")
    if outcome.is_extended:
        parts.append("one Pad")
    if outcome.has_slice:
        parts.append("one Slice")
    form = ", ".join(parts)

    clauses = [f"{outcome.applied}: {form}" if outcome.was_rewritten else f"no rewrite needed: it has {form}"]
    if outcome.folded_nodes:
        noun = "node" if outcome.folded_nodes == 1 else "nodes"
        clauses.append(f"{outcome.folded_nodes} following {noun} folded in")
    if outcome.refusal:
        clauses.append(f"not {outcome.asked}: {outcome.refusal}")
    if outcome.pads is None:
        clauses.append("cut to size at run time")
    return "; ".join(clauses)
