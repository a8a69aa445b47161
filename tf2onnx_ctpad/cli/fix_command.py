"""`tf2onnx-ctpad fix`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from tf2onnx_ctpad.cli import arguments, check_command, flags
from tf2onnx_ctpad.cli.gains import gains
from tf2onnx_ctpad.cli.reports import show_interface, show_outcomes, show_result, why_not_written
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import refuse_overwrites
from tf2onnx_ctpad.common.formats import refuse_to_replace_models
from tf2onnx_ctpad.conv_transpose.wrong_side import keep_original, restored_notice
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.fixing import fix_options, reference_for, repair
from tf2onnx_ctpad.ir.random_ops import random_ops_notice
from tf2onnx_ctpad.ir.storage import OnnxFile, load, save
from tf2onnx_ctpad.passes.serving_record import read_record
from tf2onnx_ctpad.validate.check.flow import CheckOptions, run_check
from tf2onnx_ctpad.validate.check.references import BeforeModel, Reference, from_onnx, open_reference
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
    loaded = load(args.model)
    original = loaded.copy()
    float16_inputs = arguments.float16_inputs(args)
    original.protect(args.output, ())
    refuse_overwrites([args.output], float16_inputs.files() if float16_inputs else ())
    options = fix_options(loaded.model, args.target, args.strategy, args.match, args.fold)
    reference = _reference(args, original, options.match, check_options) if check_options else None

    result = repair(loaded, options, float16_inputs, not args.no_verify, arguments.normalizations(args))
    report = None
    if reference and check_options:
        report = run_check(loaded, reference, replace(check_options, label=Path(args.output).name), terminal.step)
    if refusal := why_not_written(args, result.verification, report):
        terminal.say(refusal, "bold red")
    else:
        kept = keep_original(original, args.output, args.match)
        save(loaded, args.output)
        loaded = OnnxFile(loaded.model, Path(args.output))
        terminal.say(f"Wrote {args.output}")
        if kept:
            terminal.say(kept)
    if record := read_record(loaded.model):
        terminal.say(record.describe())
    show_interface(terminal, loaded.model)
    terminal.say()
    show_outcomes(terminal, result.outcomes)
    for notice in filter(None, [restored_notice(original.model, options.match), random_ops_notice(loaded.model)]):
        terminal.say(notice, "yellow")
    # `check` counts the copies itself, and a model that is too large to verify is too large to load twice.
    was_run = result.verification is not None and result.verification.verdict is not Verdict.NOT_TRIED
    terminal.say(gains(original, loaded, asks_the_provider=was_run and not check_options))
    show_result(terminal, result.float16, result.verification)
    return max(check_command.deliver(args, terminal, report) if report else 0, int(bool(refusal)))


def _reference(args: argparse.Namespace, original: OnnxFile, match: str, options: CheckOptions) -> Reference:
    original.protect(args.output, options.outputs)
    refuse_overwrites([args.output], options.inputs.files())
    if given := arguments.given_source(args):
        source = arguments.reference_source(args, *given)
        reference = open_reference(source, original.model, options.tf2onnx, [args.output, *options.outputs])
    else:
        reference = from_onnx(reference_for(original, match)[0])
    refuse_to_replace_models(options.outputs)
    return replace(reference, before=BeforeModel("before fix", lambda: original))
