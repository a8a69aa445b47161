"""`tf2onnx-ctpad fix`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from tf2onnx_ctpad.cli import arguments, check_command, flags
from tf2onnx_ctpad.cli.reports import show_interface, show_outcomes, show_result
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.commands.checking.flow import CheckOptions, run_check
from tf2onnx_ctpad.commands.checking.references import BeforeModel, Reference, from_onnx, open_reference
from tf2onnx_ctpad.commands.converting.fixing import fix_options, repair
from tf2onnx_ctpad.commands.converting.gains import gains
from tf2onnx_ctpad.commands.converting.originals import kept_original_text
from tf2onnx_ctpad.commands.converting.verdicts import Verdict
from tf2onnx_ctpad.common.files import refuse_overwrites
from tf2onnx_ctpad.common.formats import refuse_to_replace_models
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.state import frozen_state_notice
from tf2onnx_ctpad.graph.storage import OnnxFile, load
from tf2onnx_ctpad.passes.serving_record import read_record
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    check_options = arguments.optional_check(args)
    given = arguments.given_source(args)
    if given and not check_options:
        raise CtpadError(f"the source {given[1]} is only used with --check")
    if check_options and not given and args.match != "ort":
        raise CtpadError(
            f"--match {args.match} changes the result on purpose, so --check needs a source or --reference"
        )
    if not given:
        arguments.warn_if_given(args, flags.SOURCE_FLAGS, "without a source to --check against")
        check_options = check_options and replace(check_options, tf2onnx=Tf2onnxOptions())
    terminal.step(f"Repairing {args.model}")
    loaded = load(args.model)
    # The reference is opened before anything is written, since OUT may be IN.
    original = loaded.copy()
    reference = _reference(args, original, check_options) if check_options else None

    options = fix_options(loaded.model, args.target, args.strategy, args.match, args.fold)
    result = repair(loaded, options, args.output, arguments.float16_inputs(args), verify=not args.no_verify)
    terminal.say(f"Wrote {args.output}")
    if result.kept_original:
        terminal.say(kept_original_text(result.kept_original))
    if record := read_record(loaded.model):
        terminal.say(record.describe())
    show_interface(terminal, loaded.model)
    terminal.say()
    show_outcomes(terminal, result.outcomes)
    if notice := frozen_state_notice(loaded.model):
        terminal.say(notice, "yellow")
    # `check` counts the copies itself, and a model that is too large to verify is too large to load twice.
    was_run = result.verification is not None and result.verification.verdict is not Verdict.NOT_TRIED
    terminal.say(gains(original, loaded, asks_the_provider=was_run and not check_options))
    differs = show_result(terminal, result.float16, result.verification)
    if reference is None or check_options is None:
        return int(differs)
    terminal.say()
    report = run_check(load(args.output), reference, check_options, terminal.step)
    return max(check_command.deliver(args, terminal, report), int(differs))


def _reference(args: argparse.Namespace, original: OnnxFile, options: CheckOptions) -> Reference:
    original.protect(args.output, options.outputs)
    refuse_overwrites([args.output], options.inputs.files())
    if given := arguments.given_source(args):
        source = arguments.reference_source(args, *given)
        reference = open_reference(source, original.model, options.tf2onnx, [args.output, *options.outputs])
    else:
        reference = from_onnx(original)
    refuse_to_replace_models(options.outputs)
    return replace(reference, before=BeforeModel("before fix", lambda: original))
