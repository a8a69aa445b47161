"""`tf2onnx-ctpad convert`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import helper

from tf2onnx_ctpad.checking import references
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.check_command import check_and_report
from tf2onnx_ctpad.cli.reports import show_outcomes
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import write_atomically
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import OnnxFile

if TYPE_CHECKING:
    from tf2onnx_ctpad.sources.opened import OpenedSource

_DEFAULT_CUSTOM_DOMAIN = "ai.onnx.converters.tensorflow"


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    given = arguments.given_source(args)
    if given is None:
        raise CtpadError("give the model to convert: its path, or a flag such as --saved-model")
    source = arguments.tensorflow_source(args, *given)
    if args.dequantize and source.kind != "tflite":
        raise CtpadError("--dequantize is only for TFLite models")
    arguments.protect(args, [*source.files()])
    check_options = arguments.optional_check(args)

    terminal.step("Starting TensorFlow")
    arguments.start_tensorflow(args)
    if any(domain == "ai.onnx.contrib" for domain, _ in args.extra_opset or ()):
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow_text")  # as stock does: it registers the text ops
    from tf2onnx_ctpad.sources.loading import open_source
    from tf2onnx_ctpad_handlers import driver

    terminal.step(f"Loading {source.path}")
    opened = _renamed(open_source(source), args)
    terminal.step("Converting")
    converted = driver.run(driver.from_frozen(opened.frozen), _tf2onnx_arguments(args), args.strategy)
    if args.output:
        converted.save(args.output)
    if args.output_frozen_graph and opened.frozen.graph_def is not None:
        write_atomically(args.output_frozen_graph, opened.frozen.graph_def.SerializeToString())
    terminal.say(f"Wrote {args.output}" if args.output else "Nothing was written: add -o OUT")
    if args.output and args.large_model:
        terminal.say("It is a zip: unpack it, and open __MODEL_PROTO.onnx.")
    show_outcomes(terminal, converted.outcomes, args.strategy)
    if check_options is None:
        return 0
    model = OnnxFile(converted.embedded(), Path(args.output) if args.output else None)
    reference = references.from_opened(opened, model.model, _tf2onnx_arguments(args))
    terminal.say()
    return check_and_report(args, terminal, model, reference, check_options)


def _renamed(opened: OpenedSource, args: argparse.Namespace) -> OpenedSource:
    frozen, renames = opened.frozen, dict(opened.frozen.renames)
    for side, tensors, names in (
        ("inputs", frozen.inputs, args.rename_inputs),
        ("outputs", frozen.outputs, args.rename_outputs),
    ):
        if names and len(names) > len(tensors or ()):
            raise CtpadError(
                f"--rename-{side} has {len(names)} name(s) for these {side}: {tensors or f'(give --{side})'}"
            )
        renames.update(zip(tensors or (), names or (), strict=False))
    return replace(opened, frozen=replace(frozen, renames=renames))


def _tf2onnx_arguments(args: argparse.Namespace) -> dict[str, Any]:
    custom_ops = {
        op: domain or _DEFAULT_CUSTOM_DOMAIN
        for op, _, domain in (item.partition(":") for item in args.custom_ops or ())
    }
    return arguments.graph_arguments(args) | {
        "opset": args.opset,
        "extra_opset": [helper.make_opsetid(*opset) for opset in args.extra_opset or ()],
        "custom_ops": custom_ops,
        "target": [args.target] if args.target else None,
        "large_model": args.large_model,
        "dequantize": args.dequantize,
        "continue_on_error": args.continue_on_error,
    }
