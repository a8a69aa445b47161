"""`tf2onnx-ctpad convert`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from onnx import helper

from tf2onnx_ctpad.cli import arguments, check_command
from tf2onnx_ctpad.cli.reports import show_interface, show_outcomes, show_result
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.commands.checking import references
from tf2onnx_ctpad.commands.checking.flow import run_check
from tf2onnx_ctpad.commands.converting.flow import ConvertOptions, convert_source
from tf2onnx_ctpad.commands.converting.gains import copies_sentence
from tf2onnx_ctpad.commands.converting.verification import MOST_WEIGHT_BYTES
from tf2onnx_ctpad.common.files import refuse_overwrites
from tf2onnx_ctpad.common.formats import refuse_to_replace_models
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.passes.targets import TENSORRT
from tf2onnx_ctpad.sources.spec import SourceFile, locate
from tf2onnx_ctpad.sources.startup import keep_tensorflow_off_the_gpu, refuse_early
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

_TOO_LARGE_TO_ASK = "The model is large, so its copies between host and GPU were not counted. `audit` does that."
_DEFAULT_CUSTOM_DOMAIN = "ai.onnx.converters.tensorflow"


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    given = arguments.given_source(args)
    if given is None:
        raise CtpadError("give the model to convert: its path, or a flag such as --saved-model")
    kind, path = given
    source = SourceFile(*locate(path, kind), arguments.source_options(args))
    options = ConvertOptions(
        _tf2onnx_options(args),
        args.strategy,
        args.output,
        args.output_frozen_graph,
        rename_inputs=args.rename_inputs or (),
        rename_outputs=args.rename_outputs or (),
        verify=not args.no_verify,
        float16_inputs=arguments.float16_inputs(args),
    )
    check_options = arguments.optional_check(args)
    refuse_overwrites(options.outputs, source.files())
    if check_options:
        refuse_overwrites([*options.outputs, *check_options.outputs], [*source.files(), *check_options.inputs.files()])
        refuse_to_replace_models(check_options.outputs)

    refuse_early(source)
    terminal.step("Starting TensorFlow")
    keep_tensorflow_off_the_gpu()
    result = convert_source(source, options, terminal.step)
    terminal.say(f"Wrote {args.output}" if args.output else "Nothing was written: add -o OUT")
    if args.output and args.large_model:
        terminal.say("It is a zip: unpack it, and open __MODEL_PROTO.onnx.")
    record = recorded(result.converted.model)
    terminal.say(record.describe())
    show_interface(terminal, result.converted.model)
    terminal.say()
    show_outcomes(terminal, result.converted.outcomes)
    if check_options is None and record.target is not TENSORRT:  # `check` counts the copies itself.
        terminal.step("Asking the CUDA provider")
        is_small = result.converted.weight_bytes <= MOST_WEIGHT_BYTES
        terminal.say(copies_sentence(OnnxFile(result.converted.embedded())) if is_small else _TOO_LARGE_TO_ASK)
    for notice in result.notices:
        terminal.say(notice, "yellow")
    differs = show_result(terminal, result.float16, result.verification)
    if check_options is None:
        return int(differs)
    model = OnnxFile(result.converted.embedded(), Path(args.output) if args.output else None)
    reference = references.from_opened(result.source, model.model, options.tf2onnx)
    terminal.say()
    report = run_check(model, reference, check_options, terminal.step)
    return max(check_command.deliver(args, terminal, report), int(differs))


def _tf2onnx_options(args: argparse.Namespace) -> Tf2onnxOptions:
    custom_ops = {
        op: domain or _DEFAULT_CUSTOM_DOMAIN
        for op, _, domain in (item.partition(":") for item in args.custom_ops or ())
    }
    return replace(
        arguments.graph_options(args),
        opset=args.opset,
        extra_opset=[helper.make_opsetid(*opset) for opset in args.extra_opset or ()],
        custom_ops=custom_ops,
        target=[args.target] if args.target else None,
        large_model=args.large_model,
        dequantize=args.dequantize,
        continue_on_error=args.continue_on_error,
    )
