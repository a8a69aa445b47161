"""`tf2onnx-ctpad fix`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from tf2onnx_ctpad.cli import arguments, check_command, flags
from tf2onnx_ctpad.cli.gains import fold_sentence, gains
from tf2onnx_ctpad.cli.reports import show_interface, show_outcomes, show_result, why_not_written
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.conv_transpose.wrong_side import keep_original, restored_notice
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.fixing import fix_request, reference_for, repair
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.random_ops import random_ops_notice
from tf2onnx_ctpad.ir.storage import load, save
from tf2onnx_ctpad.load.spec import Source
from tf2onnx_ctpad.passes.job import Goal
from tf2onnx_ctpad.passes.serving_record import read_record
from tf2onnx_ctpad.validate.check.flow import CheckOptions, run_check
from tf2onnx_ctpad.validate.check.references import BeforeModel, Reference, files_of, from_onnx, open_reference
from tf2onnx_ctpad.validate.verdicts import Verdict
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    check_options = arguments.optional_check(args)
    given = arguments.given_source(args)
    if given and not check_options:
        raise CtpadError(f"the source {given[1]} is only used with --check")
    if not given:
        arguments.warn_if_given(args, flags.SOURCE_FLAGS, "without a source to --check against")
        check_options = check_options and replace(check_options, tf2onnx=Tf2onnxOptions())
    terminal.step(f"Repairing {args.model}")
    original = load(args.model)
    request = fix_request(original.proto, args.target, args.match, args.fold, arguments.request(args))
    source = arguments.reference_source(args, *given) if given else None
    inputs = [*original.data_files(), *(check_options or request).inputs.files(), *(files_of(source) if source else ())]
    guard_outputs([args.output], inputs, check_options.outputs if check_options else (), edited=args.model)
    reference = _reference(source, original, request.match, check_options) if check_options else None
    loaded, rewritten, verification = repair(original, request)
    report = None
    if reference and check_options:
        report = run_check(loaded, reference, replace(check_options, label=Path(args.output).name), terminal.step)
    if refusal := why_not_written(args, verification, report):
        terminal.say(refusal, "bold red")
    else:
        kept = keep_original(original, args.output, args.match)
        save(loaded, args.output)
        loaded = OnnxModel(loaded.proto, Path(args.output))
        terminal.say(f"Wrote {args.output}")
        if kept:
            terminal.say(kept)
    if record := read_record(loaded.proto):
        terminal.say(record.describe())
    show_interface(terminal, loaded.proto)
    terminal.say()
    show_outcomes(terminal, rewritten.layers)
    for notice in filter(None, [restored_notice(original.proto, request.match), random_ops_notice(loaded.proto)]):
        terminal.say(notice, "yellow")
    # `check` counts the copies itself, and a model that is too large to verify is too large to load twice.
    was_run = verification is not None and verification.verdict is not Verdict.NOT_TRIED
    terminal.say(gains(original, loaded, asks_the_provider=was_run and not check_options))
    if request.goal is Goal.FIX and not refusal:
        written = shell_word(args.output)
        if gain := fold_sentence(loaded, f"tf2onnx-ctpad fix {written} -o {written} --fold"):
            terminal.say(gain)
    show_result(terminal, rewritten.float16, verification)
    return max(check_command.deliver(args, terminal, report) if report else 0, int(bool(refusal)))


def _reference(source: Source | None, original: OnnxModel, match: str, options: CheckOptions) -> Reference:
    if source:
        reference = open_reference(source, original.proto, options.tf2onnx)
    else:
        reference = from_onnx(reference_for(original, match)[0])
    return replace(reference, before=BeforeModel("before fix", lambda: original))
