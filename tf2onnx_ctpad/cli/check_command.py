"""`tf2onnx-ctpad check`, and the `--check` of `convert` and `fix`."""

from __future__ import annotations

import argparse

from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.reports import show_check
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.storage import load
from tf2onnx_ctpad.validate.check.flow import check_against
from tf2onnx_ctpad.validate.check.report import CheckReport


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    given = arguments.given_source(args)
    if given is None:
        raise CtpadError("give the source to check against: its path, or a flag such as --saved-model or --onnx")
    options = arguments.check_options(args)
    report = check_against(load(args.model), arguments.reference_source(args, *given), options, terminal.step)
    return deliver(args, terminal, report)


def deliver(args: argparse.Namespace, terminal: Terminal, report: CheckReport) -> int:
    """Show the report or write its JSON, and return the exit code."""
    if not terminal.json(report.to_json()):
        if args.command != "check":
            terminal.say()
        show_check(terminal, report)
    for warning in report.warnings:
        terminal.warn(warning)
    return 0 if report.passed else 1
