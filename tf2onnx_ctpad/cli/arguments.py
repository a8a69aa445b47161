"""Turning parsed flags into the library's options."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.checking.comparison import Tolerance
from tf2onnx_ctpad.checking.flow import CheckOptions
from tf2onnx_ctpad.checking.inputs import InputOptions
from tf2onnx_ctpad.common.files import PathLike, refuse_overwrite
from tf2onnx_ctpad.errors import CtpadError, require, summary
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.sources.spec import KINDS, SourceSpec, locate

_INPUT = re.compile(r"\s*([^,\[\]]+?)\s*(?:\[([-\d,\s]*)\])?\s*(?:,|$)")


def given_source(args: argparse.Namespace) -> tuple[str | None, str] | None:
    """The one source on the command line: its flag without dashes (None for a bare path), and its path."""
    flags = {kind: getattr(args, kind.replace("-", "_"), None) for kind in (*KINDS, "onnx", "reference")}
    given = [(kind, path) for kind, path in ((None, args.source), *flags.items()) if path]
    if len(given) > 1:
        raise CtpadError(f"give one source, not {' and '.join(path for _, path in given)}")
    return given[0] if given else None


def tensorflow_source(args: argparse.Namespace, kind: str | None, path: str) -> SourceSpec:
    return SourceSpec(
        *locate(path, kind),
        inputs=list(_inputs(args)) or None,
        outputs=args.outputs,
        tag=args.tag,
        signature_def=args.signature_def,
        concrete_function=args.concrete_function,
        use_graph_names=args.use_graph_names,
        large_model=getattr(args, "large_model", False),
        trust_model=args.trust_model,
    )


def _inputs(args: argparse.Namespace) -> dict[str, list[int | None] | None]:
    text = args.inputs or ""
    try:
        if _INPUT.sub("", text):
            raise ValueError
        return {
            match[1]: None if match[2] is None else [int(n) if int(n) >= 0 else None for n in match[2].split(",") if n]
            for match in _INPUT.finditer(text)
        }
    except ValueError:
        raise CtpadError(f"--inputs must look like x:0[1,64,64,3],training:0, not {text!r}") from None


def start_tensorflow(args: argparse.Namespace) -> None:
    tf = require("tensorflow")
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")  # or it takes the memory that onnxruntime needs
    for library in getattr(args, "load_op_libraries", None) or ():
        try:
            tf.load_op_library(os.fspath(Path(library).resolve()))
        except tf.errors.OpError as error:
            raise CtpadError(f"cannot load the op library {library}: {summary(error)}") from error


def graph_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The tf2onnx arguments that shape a model's inputs and outputs, for our conversion and for stock's row."""
    return {
        "shape_override": {name: shape for name, shape in _inputs(args).items() if shape is not None} or None,
        "ignore_default": args.ignore_default,
        "use_default": args.use_default,
        "inputs_as_nchw": args.inputs_as_nchw,
        "outputs_as_nchw": args.outputs_as_nchw,
    }


def input_options(args: argparse.Namespace) -> InputOptions:
    return InputOptions(dict(args.shape), dict(args.range), dict(args.value), args.data, args.seed)


def check_options(args: argparse.Namespace) -> CheckOptions:
    return CheckOptions(
        sessions.SessionSettings(sessions.choose_provider(args.provider), tf32=args.tf32),
        input_options(args),
        Tolerance(args.atol, args.rtol, args.tf32),
        args.repeat,
        [*(args.inputs_as_nchw or ()), *(args.outputs_as_nchw or ())],
        args.save_reference,
    )


def optional_check(args: argparse.Namespace) -> CheckOptions | None:
    """For `convert` and `fix`. It is called first, so that a check that cannot run stops them before they write."""
    if args.check:
        return check_options(args)
    for name in ("html", "json", "save_reference", "data", "shape", "range", "value", "atol", "rtol"):
        if getattr(args, name):
            raise CtpadError(f"--{name.replace('_', '-')} needs --check")
    return None


def protect(args: argparse.Namespace, inputs: list[PathLike | None], in_place: PathLike | None = None) -> None:
    """Refuse any output that would replace an input or another output. Only `--output` may replace `in_place`."""
    taken = [*inputs, getattr(args, "data", None)]
    for name in ("output", "output_frozen_graph", "html", "json", "save_reference"):
        if (path := getattr(args, name, None)) and path != "-":
            refuse_overwrite(path, taken if name == "output" else [*taken, in_place])
            taken.append(path)
