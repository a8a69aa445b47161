"""Turning parsed flags into the library's options."""

from __future__ import annotations

import argparse
import re
from typing import Any

from tf2onnx_ctpad.common.files import read_head
from tf2onnx_ctpad.common.switch_names import is_training_switch
from tf2onnx_ctpad.data.files import data_files, listing
from tf2onnx_ctpad.data.normalization import Normalization
from tf2onnx_ctpad.errors import CtpadError, warn_no_effect
from tf2onnx_ctpad.load.spec import KINDS, Source, SourceOptions
from tf2onnx_ctpad.load.startup import keep_tensorflow_off_the_gpu, refuse_early
from tf2onnx_ctpad.pipeline import Request
from tf2onnx_ctpad.runtime import serving, sessions
from tf2onnx_ctpad.validate.check.flow import CheckOptions
from tf2onnx_ctpad.validate.check.references import locate_reference, needs_tensorflow
from tf2onnx_ctpad.validate.comparison import Tolerance
from tf2onnx_ctpad.validate.inputs import DataFiles, InputOptions, parsed_normalizations
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

_INPUT = re.compile(r"\s*([^,\[\]]+?)\s*(?:\[([-\d,\s]*)\])?\s*(?:,|$)")


def given_source(args: argparse.Namespace) -> tuple[str | None, str] | None:
    """Return the source's flag without dashes (None for a bare path) and its path. Raise if several are given."""
    flags = {kind: getattr(args, kind.replace("-", "_"), None) for kind in (*KINDS, "onnx", "reference")}
    given = [(kind, path) for kind, path in ((None, args.source), *flags.items()) if path]
    if len(given) > 1:
        raise CtpadError(f"give one source, not {' and '.join(path for _, path in given)}")
    return given[0] if given else None


def source_options(args: argparse.Namespace) -> SourceOptions:
    return SourceOptions(
        inputs=list(_inputs(args)) or None,
        outputs=args.outputs,
        tag=args.tag,
        signature_def=args.signature_def,
        concrete_function=args.concrete_function,
        use_graph_names=args.use_graph_names,
        trust_model=args.trust_model,
        load_op_libraries=args.load_op_libraries,
        state_as_io=getattr(args, "state_as_io", True),
        imports=_value_of(args, "--import"),
        weights=args.weights,
        any_size=args.any_size,
        kept_inputs=args.ignore_default or (),
    )


def take_fixed_values(args: argparse.Namespace) -> dict[str, Any]:
    """Remove from `--value` what a conversion fixes. `--check` and `--float16` are fed all but a training switch."""
    is_fed = args.check or args.float16
    fixed = {name: value for name, value in args.value if not is_fed or is_training_switch(name)}
    args.value = [pair for pair in args.value if pair[0] not in fixed]
    return fixed


def reference_source(args: argparse.Namespace, kind: str | None, path: str) -> Source:
    source = locate_reference(path, source_options(args), kind)
    warn_if_given(
        args, ["--rename-inputs", "--rename-outputs"], "here: inputs and outputs are matched by name, then by position"
    )
    if source.kind == "reference" and args.command == "check":
        warn_if_given(args, ["--no-before"], "on a reference bundle")
    if needs_tensorflow(source):
        if args.no_before or args.command != "check":
            warn_if_given(args, ["--ignore_default", "--use_default"], "without the row for stock tf2onnx")
        refuse_early(source)
        keep_tensorflow_off_the_gpu()
    return source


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


def graph_options(args: argparse.Namespace) -> Tf2onnxOptions:
    """Return the options that shape a model's inputs and outputs, for our conversion and for stock's row."""
    return Tf2onnxOptions(
        shape_override={name: shape for name, shape in _inputs(args).items() if shape is not None} or None,
        ignore_default=args.ignore_default,
        use_default=args.use_default,
        inputs_as_nchw=args.inputs_as_nchw,
        outputs_as_nchw=args.outputs_as_nchw,
    )


def input_options(args: argparse.Namespace) -> InputOptions:
    data = given_data(args.data or [])
    return InputOptions(
        dict(args.shape), dict(args.range), dict(args.value), data, args.seed or 0, normalizations(args)
    )


def normalizations(args: argparse.Namespace) -> dict[str, Normalization]:
    return parsed_normalizations(dict(args.normalize))


def request(args: argparse.Namespace) -> Request:
    """Return what `convert` and `fix` have in common."""
    float16 = input_options(args) if args.float16 else None
    return Request(
        strategy=args.strategy,
        float16=float16,
        normalize=normalizations(args),
        stream=args.stream,
        verify=not args.no_verify,
    )


def given_data(given: list[str]) -> DataFiles | None:
    named_paths = []
    for text in given:
        name, separator, path = text.partition("=")
        is_named = separator and not any(item.exists() for item in listing(text).files)  # A path may contain "=".
        named_paths.append((name, path) if is_named else ("", text))
        for file in data_files(named_paths[-1][1]):
            read_head(file)  # A missing or empty file stops the command before any work is done.
    return DataFiles(tuple(named_paths)) if named_paths else None


def session_settings(args: argparse.Namespace) -> sessions.SessionSettings:
    return serving.choose_settings(args.provider or "auto", tf32=args.tf32, options=dict(args.option or ()))


def report_files(args: argparse.Namespace) -> list[str]:
    return [args.json] if args.json and args.json != "-" else []


def check_options(args: argparse.Namespace) -> CheckOptions:
    settings = session_settings(args)
    return CheckOptions(
        settings,
        input_options(args),
        Tolerance(args.atol, args.rtol, settings.tf32),
        repeat=1 if args.repeat is None else args.repeat,
        before=not args.no_before,
        tf2onnx=graph_options(args),
        save_reference=args.save_reference,
        reports=report_files(args),
        minimum=dict(pair for pairs in args.min or () for pair in pairs),
        reading=dict(args.reading or ()),
        is_provider_named=args.provider not in (None, "auto"),
        html=args.html,
    )


def optional_check(args: argparse.Namespace) -> CheckOptions | None:
    """Return the options of `--check`. Call this first, so that a check that cannot run fails before any write."""
    if args.check:
        return check_options(args)
    inputs = () if args.float16 else ("--data", "--shape", "--range", "--value")
    for flag in ("--html", "--json", "--save-reference", *inputs, "--atol", "--rtol", "--min", "--reading"):
        if _value_of(args, flag):
            raise CtpadError(f"{flag} needs --check")
    flags = ["--atol", "--rtol", "--provider", "--tf32", "--option", "--repeat", "--no-before"]
    warn_if_given(args, flags if args.float16 else [*flags, "--seed"], "without --check")
    return None


def warn_if_given(args: argparse.Namespace, flags: list[str], circumstance: str) -> None:
    for flag in flags:
        value = _value_of(args, flag)
        if value is not None and value is not False:  # A value of 0 counts as given.
            warn_no_effect(flag, circumstance)


def _value_of(args: argparse.Namespace, flag: str) -> Any:
    return getattr(args, flag.removeprefix("--").replace("-", "_"))
