"""`tf2onnx-ctpad check`, and the `--check` of `convert` and `fix`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from tf2onnx_ctpad.checking import html_report, references
from tf2onnx_ctpad.checking.bundle import load_bundle
from tf2onnx_ctpad.checking.flow import CheckOptions, run_check
from tf2onnx_ctpad.checking.references import Reference
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.reports import show_check
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import write_atomically
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import OnnxFile, load


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    given = arguments.given_source(args)
    if given is None:
        raise CtpadError("give the source to check against: its path, or a flag such as --saved-model or --onnx")
    options, loaded = arguments.check_options(args), load(args.model)
    arguments.protect(args, [args.model, *loaded.data_files()])
    return check_and_report(args, terminal, loaded, open_reference(args, terminal, given, loaded), options)


def open_reference(
    args: argparse.Namespace, terminal: Terminal, given: tuple[str | None, str], model: OnnxFile
) -> Reference:
    kind, path = given
    kind = kind or references.kind_without_tensorflow(path)
    terminal.step(f"Loading {path}")
    if kind == "reference":
        arguments.protect(args, [path])
        return Reference(load_bundle(path))
    if kind == "onnx":
        other = load(path)
        arguments.protect(args, [path, *other.data_files()])
        return references.from_onnx(other)
    source = arguments.tensorflow_source(args, kind, path)
    arguments.protect(args, [*source.files()])
    arguments.start_tensorflow(args)
    return references.from_source(source, model.model, arguments.graph_arguments(args))


def check_and_report(
    args: argparse.Namespace, terminal: Terminal, model: OnnxFile, reference: Reference, options: CheckOptions
) -> int:
    report = run_check(model, replace(reference, before=None) if args.no_before else reference, options, terminal.step)
    if args.html:
        write_atomically(args.html, html_report.render(report).encode())
    if not terminal.json(report.to_json()):
        show_check(terminal, report)
    for warning in report.warnings:
        terminal.warn(warning)
    return 0 if report.passed else 1
