"""`tf2onnx-ctpad fix`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from tf2onnx_ctpad.checking.references import BeforeModel, from_onnx
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.check_command import check_and_report, open_reference
from tf2onnx_ctpad.cli.reports import show_outcomes
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import load, save
from tf2onnx_ctpad.passes.pipeline import RewriteOptions, repair


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    check_options, given = arguments.optional_check(args), arguments.given_source(args)
    if given and not check_options:
        raise CtpadError(f"the source {given[1]} is only used with --check")
    if check_options and not given and args.match != "ort":
        raise CtpadError(
            f"--match {args.match} changes the result on purpose, so --check needs a source or --reference"
        )
    terminal.step(f"Repairing {args.model}")
    loaded = load(args.model)
    arguments.protect(args, [*loaded.data_files()], in_place=args.model)
    reference = None
    if check_options:  # opened before anything is written, since OUT may be IN
        original = loaded.copy()
        reference = open_reference(args, terminal, given, original) if given else from_onnx(original)
        reference = replace(reference, before=BeforeModel("before fix", lambda: original))

    outcomes = repair(loaded.model, RewriteOptions(args.strategy, args.match, args.fold), loaded.read_external)
    terminal.step(f"Writing {args.output}")
    save(loaded, args.output)
    terminal.say(f"Wrote {args.output}")
    show_outcomes(terminal, outcomes, args.strategy)
    if reference is None or check_options is None:
        return 0
    terminal.say()
    return check_and_report(args, terminal, load(args.output), reference, check_options)
