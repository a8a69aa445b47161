"""The tables that more than one command prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tf2onnx_ctpad.cli.terminal import Terminal

if TYPE_CHECKING:
    from tf2onnx_ctpad.checking.report import CheckReport
    from tf2onnx_ctpad.passes.pipeline import Outcome

KERNEL_STATUS = "The kernel's CUDA half is compiled and emulated only: it has not yet run on a GPU."


def layer_name(name: str, place: str) -> str:
    return name if place == "main graph" else f"{name} (in {place})"


def pads_text(pads: list[int] | None) -> str:
    return "at run time" if pads is None else str(pads)


def show_outcomes(terminal: Terminal, outcomes: Sequence[Outcome], strategy: str) -> None:
    if not outcomes:
        terminal.say("The model has no transposed convolution.")
        return
    rows = ([layer_name(item.name, item.place), pads_text(item.pads), item.action] for item in outcomes)
    terminal.table(["layer", "pads", "what was done"], rows)
    if strategy == "kernel":
        terminal.say(f"To use the kernel, run `tf2onnx-ctpad build-kernel` and register that library. {KERNEL_STATUS}")


def show_check(terminal: Terminal, report: CheckReport) -> None:
    from tf2onnx_ctpad.checking.report import COLUMNS

    for line in (*report.setting(), *(f"Note: {note}." for note in report.notes)):
        terminal.say(line, "dim")
    terminal.table(COLUMNS, (row.cells() for row in report.rows))
    for line in report.findings():
        terminal.say(line)
