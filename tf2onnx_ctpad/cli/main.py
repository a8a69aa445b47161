"""The entry point: the commands, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from tf2onnx_ctpad import __version__
from tf2onnx_ctpad.cli import flags
from tf2onnx_ctpad.common.constants import PROVIDERS
from tf2onnx_ctpad.errors import CtpadError, printable, summary
from tf2onnx_ctpad.targets import STOCK_TARGETS

# Each command's help leads with an example, and with the flags that most people need.
_EXAMPLES = {
    "convert": "unet.keras -o unet.onnx --any-size",
    "audit": "unet.onnx",
    "fix": "unet.onnx -o fixed.onnx --fold",
    "check": "unet.onnx unet.keras --data images --min dice=0.98 --html report.html",
    "predict": "unet.onnx slide.tif -o mask.tif --normalize unit --labels",
    "bench": "unet.onnx -o best.onnx",
}
_LEADING_FLAGS = {
    "convert": [
        "--output",
        "--any-size",
        "--import",
        "--weights",
        "--target",
        "--float16",
        "--outputs",
    ],
    "audit": ["--max-copies", "--target", "--json"],
    "fix": ["--output", "--fold", "--match", "--target", "--float16"],
    "check": ["--data", "--min", "--html", "--json", "--normalize", "--any-size", "--import", "--save-reference"],
    "predict": ["--output", "--normalize", "--labels", "--tile", "--memory"],
    "bench": ["--output", "--provider", "--shape", "--runs"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tf2onnx-ctpad",
        description="Convert TensorFlow segmentation, generative and audio models to ONNX that equals them and stays "
        "on the GPU.",
        epilog="Exit codes: 0 all is well, 1 a finding, 2 bad input or a missing piece.",
    )
    parser.add_argument("--version", action="version", version=f"tf2onnx-ctpad {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, description: str, usage: str) -> argparse.ArgumentParser:
        child = commands.add_parser(
            name, help=description, description=description, usage=f"%(prog)s {usage}", prog=f"{parser.prog} {name}"
        )
        if name in _EXAMPLES:
            child.description = f"{description[0].upper()}{description[1:]}, as in: {child.prog} {_EXAMPLES[name]}"
        child._negative_number_matcher = re.compile(r"-\.?\d")  # Otherwise `--range -1,1` is taken for a flag.
        child.add_argument("-v", "--verbose", action="count", default=0, help="show every layer and file, and the logs")
        child.add_argument("--debug", action="store_true", help="show tracebacks")
        return child

    convert = command("convert", "convert a TensorFlow model", "PATH -o OUT [options]")
    convert.add_argument("source", nargs="?", metavar="PATH", help="a SavedModel, or a Keras, TFLite or TF1 file")
    convert.add_argument("-o", "--output", metavar="OUT", help="the ONNX file to write")
    convert.add_argument("--check", action="store_true", help="then compare the result with the source")
    convert.add_argument("--no-verify", action="store_true", help="write the result without trying it first")
    convert.add_argument(
        "--state-as-io",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="make a streaming model's state inputs and outputs, or else freeze it at its present values",
    )
    flags.add_target(convert, "cuda", STOCK_TARGETS)
    flags.add_strategy(convert)
    flags.add_float16(convert)
    flags.add_stream(convert)
    flags.add_source(convert, references=False)
    flags.add_tf2onnx(convert)
    flags.add_checking(convert)

    audit = command("audit", "find what keeps an ONNX file off the GPU, or makes it wrong", "MODEL... [options]")
    audit.add_argument("model", metavar="MODEL", help="one or more ONNX files")
    audit.add_argument("more_models", nargs="*", default=[], metavar="MODEL", help=argparse.SUPPRESS)
    audit.add_argument("--quick", action="store_true", help="judge only the transposed convolutions, by rule")
    audit.add_argument("--max-copies", metavar="N", type=int, help="exit 1 if the CUDA provider makes more copies")
    flags.add_target(audit, "the one that it records")
    flags.add_option(audit)
    audit.add_argument("--json", action="store_const", const="-", help="print the report as JSON")

    fix = command("fix", "repair an ONNX file, without TensorFlow", "IN -o OUT [options]")
    fix.add_argument("model", metavar="IN", help="an ONNX file from any exporter")
    fix.add_argument("source", nargs="?", metavar="SOURCE", help="for --check (default: IN as it was)")
    fix.add_argument("-o", "--output", metavar="OUT", required=True, help="the ONNX file to write, which may be IN")
    fix.add_argument("--check", action="store_true", help="then compare the result with IN, or with a source")
    fix.add_argument("--no-verify", action="store_true", help="write the result without trying it beside IN first")
    flags.add_target(fix, "the one that it records")
    flags.add_strategy(fix)
    flags.add_float16(fix)
    flags.add_stream(fix)
    flags.add_repair(fix)
    flags.add_source(fix, references=True)
    flags.add_checking(fix)

    check = command("check", "compare an ONNX file with its source", "MODEL SOURCE [options]")
    check.add_argument("model", metavar="MODEL", help="the ONNX file to check")
    check.add_argument(
        "source", nargs="?", metavar="SOURCE", help="a TensorFlow model, an ONNX file, or a saved reference"
    )
    flags.add_source(check, references=True)
    flags.add_checking(check)

    predict = command("predict", "run an ONNX file on images, volumes or sounds of any size", "MODEL INPUT... -o OUT")
    predict.add_argument("model", metavar="MODEL", help="the ONNX file to run")
    predict.add_argument("data", metavar="INPUT", nargs="+", help="a file, folder or pattern, or NAME=PATH")
    predict.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="a .npy, TIFF, NIfTI, PNG or WAV, or a folder"
    )
    flags.add_predicting(predict)

    bench = command(
        "bench", "time an ONNX file under each strategy, and on CUDA each serving option", "MODEL [-o BEST] [options]"
    )
    bench.add_argument("model", metavar="MODEL", help="the ONNX file to time")
    bench.add_argument("-o", "--output", metavar="BEST", help="write the fastest variant")
    bench.add_argument("--runs", metavar="N", type=int, default=30, help="timed runs of each variant (default: 30)")
    bench.add_argument("--no-tf32", action="store_true", help="time with TF32 off, as tf2onnx_ctpad.session serves")
    flags.add_repair(bench)
    flags.add_running(bench)

    kernel = command("build-kernel", "compile the bundled kernel, and print the library's path", "[options]")
    kernel.add_argument("-o", "--output", metavar="DIR", help="also write it there, to copy to another machine")
    kernel.add_argument("--cpu-only", action="store_true", help="leave out the CUDA back end, even if nvcc is there")

    demo = command("demo", "convert three small models with stock tf2onnx and with us, and compare", "[options]")
    demo.add_argument("--provider", choices=PROVIDERS, default="auto", help="default: cuda when it works, else cpu")
    demo.add_argument("--save", metavar="DIR", help="keep the Keras models, both conversions and a picture in DIR")
    for name, leading in _LEADING_FLAGS.items():
        _lead_with(commands.choices[name], leading)
    return parser


def _lead_with(parser: argparse.ArgumentParser, leading: Sequence[str]) -> None:
    """Move these flags to a group that the help shows first. argparse has no public way to order its groups."""
    actions = [parser._option_string_actions[flag] for flag in leading]
    for group in parser._action_groups:
        group._group_actions[:] = [action for action in group._group_actions if action not in actions]
    parser.add_argument_group("most used")._group_actions.extend(actions)
    parser._action_groups.insert(1, parser._action_groups.pop())
    parser._optionals.title = "further options"


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(flags.with_data_flags(sys.argv[1:] if argv is None else argv))
    os.environ["KERAS_BACKEND"] = "tensorflow"  # A Keras file loads under any backend, and we convert from this one.
    from tf2onnx_ctpad.cli.terminal import open_terminal

    try:
        with _terminate_like_interrupt(), open_terminal(args) as terminal:
            module = importlib.import_module(f"tf2onnx_ctpad.cli.{args.command.replace('-', '_')}_command")
            return int(module.run(args, terminal))
    except KeyboardInterrupt:
        print("tf2onnx-ctpad: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise Python complains again as it exits.
        return 141
    except Exception as error:
        if args.debug:
            raise
        known = isinstance(error, CtpadError)
        message = str(error) if known else f"{type(error).__name__}: {summary(error)} (--debug shows where)"
        print(f"tf2onnx-ctpad: error: {printable(message)}", file=sys.stderr)
        return 2


@contextmanager
def _terminate_like_interrupt() -> Iterator[None]:
    """Treat SIGTERM as an interrupt, so that `kill` also removes a half-written temporary file."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
