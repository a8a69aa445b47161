"""The tables that more than one command prints."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from onnx import ModelProto

from tf2onnx_ctpad.cli import interface
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome, action_text, layer_text, pads_text
from tf2onnx_ctpad.float16.step import Float16Outcome
from tf2onnx_ctpad.validate.check.files import file_table
from tf2onnx_ctpad.validate.check.report import CheckReport
from tf2onnx_ctpad.validate.verdicts import Verdict, Verification

_MOST_FILES = 10
KERNEL_STATUS = "The kernel's CUDA back end is compiled and emulated only: it has not yet run on a GPU."


def show_interface(terminal: Terminal, model: ModelProto) -> None:
    terminal.table(interface.COLUMNS, interface.interface_rows(model, shows_state=terminal.is_verbose))
    for sentence in filter(
        None, [interface.sizes_sentence(model), *interface.tiles_sentences(model), *interface.stream_sentences(model)]
    ):
        terminal.say(sentence)


def show_outcomes(terminal: Terminal, outcomes: Sequence[LayerOutcome]) -> None:
    if not outcomes:
        terminal.say("The model has no transposed convolution.")
        return
    shown = [item for item in outcomes if item.was_changed or terminal.is_verbose]
    if shown:
        rows = ([layer_text(item.name, item.place), pads_text(item.pads), action_text(item)] for item in shown)
        terminal.table(["layer", "pads", "what was done"], rows)
    if hidden := len(outcomes) - len(shown):
        terminal.say(f"{hidden} transposed convolution(s) needed no change. -v lists them.")
    if any(outcome.applied == "kernel" for outcome in outcomes):
        terminal.say(f"To use the kernel, run `tf2onnx-ctpad build-kernel` and register that library. {KERNEL_STATUS}")


def why_not_written(
    args: argparse.Namespace, verification: Verification | None, report: CheckReport | None
) -> str | None:
    if verification and verification.verdict is Verdict.DIFFERS:
        return "Nothing was written, since the model differs from its source. --no-verify writes it anyway."
    if report and not report.passed and not args.no_verify:
        return "Nothing was written, since the model fails the check. --no-verify writes it anyway."
    return None


def show_result(terminal: Terminal, float16: Float16Outcome | None, verification: Verification | None) -> None:
    """Print the float16 and verification results of `convert` or `fix`."""
    for line in float16.lines() if float16 else ():
        terminal.say(line)
    if verification:
        styles = {Verdict.AGREES: "", Verdict.DIFFERS: "bold red"}
        terminal.say(verification.message, styles.get(verification.verdict, "bold yellow"))


def show_check(terminal: Terminal, report: CheckReport) -> None:
    for line in (*report.setting(), *(f"Note: {note}." for note in report.notes)):
        terminal.say(line, "dim")
    terminal.table(*report.table())
    shown = report.worst_files(None if terminal.is_verbose else _MOST_FILES)
    if shown:
        terminal.say()
        terminal.table(*file_table(shown))
        if hidden := len(report.files) - len(shown):
            terminal.say(f"The worst come first. -v and --json also have the other {hidden}.", "dim")
    for line in report.findings():
        terminal.say(line)
