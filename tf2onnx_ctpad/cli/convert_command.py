"""`tf2onnx-ctpad convert`."""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from onnx import helper

from tf2onnx_ctpad.cli import arguments, check_command
from tf2onnx_ctpad.cli.gains import copies_sentence
from tf2onnx_ctpad.cli.reports import show_interface, show_outcomes, show_result, why_not_written
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.constants import MOST_WEIGHT_BYTES
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.converting import ConversionResult, ConvertOptions, convert_source
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import copied
from tf2onnx_ctpad.ir.storage import load, save
from tf2onnx_ctpad.load.spec import SourceFile, locate
from tf2onnx_ctpad.load.startup import keep_tensorflow_off_the_gpu, refuse_early
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.targets import Feature
from tf2onnx_ctpad.validate.check import references
from tf2onnx_ctpad.validate.check.flow import CheckOptions, run_check
from tf2onnx_ctpad.validate.check.report import CheckReport
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

_TOO_LARGE_TO_ASK = "The model is large, so its copies between host and GPU were not counted. `audit` does that."
_DEFAULT_CUSTOM_DOMAIN = "ai.onnx.converters.tensorflow"


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    given = arguments.given_source(args)
    if given is None:
        raise CtpadError("give the model to convert: its path, or a flag such as --saved-model")
    kind, path = given
    fixed = arguments.take_fixed_values(args)
    reading = replace(arguments.source_options(args), values=fixed)
    source = SourceFile(*locate(path, kind, bool(reading.imports)), reading)
    options = ConvertOptions(
        arguments.request(args),
        _tf2onnx_options(args),
        args.output,
        args.output_frozen_graph,
        rename_inputs=args.rename_inputs or (),
        rename_outputs=args.rename_outputs or (),
    )
    check_options = arguments.optional_check(args)
    data = (check_options or options.request).inputs.files()
    guard_outputs(options.outputs, [*source.files(), *data], check_options.outputs if check_options else ())
    refuse_early(source)
    terminal.step("Starting TensorFlow")
    keep_tensorflow_off_the_gpu()
    result = convert_source(source, options, terminal.step)
    report = _checked(result, options, check_options, terminal) if check_options else None
    if refusal := why_not_written(args, result.verification, report):
        terminal.say(refusal, "bold red")
    else:
        result.write(options)
        terminal.say(f"Wrote {args.output}" if args.output else "Nothing was written: add -o OUT")
        if args.output and args.large_model:
            terminal.say("It is a zip: unpack it, and open __MODEL_PROTO.onnx.")
    record = recorded(result.converted.model)
    terminal.say(record.describe())
    show_interface(terminal, result.converted.model)
    terminal.say()
    show_outcomes(terminal, result.rewritten.layers)
    if check_options is None and record.target.has(Feature.CUDA):  # `check` counts the copies itself.
        terminal.step("Asking the CUDA provider")
        is_small = result.converted.weight_bytes <= MOST_WEIGHT_BYTES
        terminal.say(copies_sentence(OnnxModel(result.converted.embedded())) if is_small else _TOO_LARGE_TO_ASK)
    for notice in result.notices:
        terminal.say(notice, "yellow")
    show_result(terminal, result.rewritten.float16, result.verification)
    return max(check_command.deliver(args, terminal, report) if report else 0, int(bool(refusal)))


def _checked(
    result: ConversionResult, options: ConvertOptions, checking: CheckOptions, terminal: Terminal
) -> CheckReport:
    model = result.converted.embedded()
    reference = references.from_opened(result.source, model, options.tf2onnx)
    checking = replace(checking, label=Path(options.output or "tf2onnx-ctpad").name)
    if result.converted.weight_bytes <= MOST_WEIGHT_BYTES:
        return run_check(OnnxModel(model), reference, checking, terminal.step)
    with tempfile.TemporaryDirectory() as folder:  # onnxruntime takes a model over 2 GB only from a file.
        save(OnnxModel(copied(model)), Path(folder, "model.onnx"))
        return run_check(load(Path(folder, "model.onnx")), reference, checking, terminal.step)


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
