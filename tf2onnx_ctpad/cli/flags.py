"""Flags that several commands share, and their parsing."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.common.constants import MATCHES, MEASURES, PROVIDERS
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.targets import TARGETS

SOURCE_FLAGS = [  # The flags of `add_source` that say how to read a source, not where it is.
    *("--inputs", "--outputs", "--tag", "--signature_def", "--concrete_function", "--use-graph-names", "--trust-model"),
    *("--load_op_libraries", "--ignore_default", "--use_default", "--rename-inputs", "--rename-outputs"),
    *("--inputs-as-nchw", "--outputs-as-nchw", "--import", "--weights", "--any-size"),
]


def with_data_flags(words: Sequence[str]) -> list[str]:
    """Repeat `--data` for each file that a shell has made of a pattern. A later word may still be the model."""
    result: list[str] = []
    for word in words:
        suffix = Path(word).suffix.lower()
        if (
            result[-2:-1] == ["--data"]
            and suffix
            and Path(result[-1]).suffix.lower() == suffix
            and Path(word).is_file()
        ):
            result.append("--data")
        result.append(word)
    return result


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    return name, value


def _shape(text: str) -> tuple[str, list[int]]:
    name, value = _named(text)
    try:
        return name, [int(size) for size in re.split("[,x]", value.strip("[]()")) if size.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a shape such as image=1,64,64,3, not {text!r}") from None


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, value = _named(text)
    try:
        low, high = map(float, value.strip("[]()").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a range such as image=0,255, not {text!r}") from None
    return name, (low, high)


def _value(text: str) -> tuple[str, Any]:
    name, value = _named(text)
    try:
        return name, json.loads(f"[{value}]" if "," in value and "[" not in value else value.lower())
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a value such as training=false, not {text!r}") from None


def _option(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as prefer_nhwc=1, not {text!r}")
    return name, value


def _minimum(text: str) -> list[tuple[str, float]]:
    try:
        pairs = [(key.strip(), float(value)) for key, value in (item.rsplit("=", 1) for item in text.split(","))]
        return [(re.sub(r"[^:]+$", lambda measure: measure[0].lower(), key), value) for key, value in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected MEASURE=VALUE, such as dice=0.98, not {text!r}") from None


def _opsets(text: str) -> list[tuple[str, int]]:
    try:
        return [(domain, int(version)) for domain, version in (item.split(":") for item in _names(text))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected DOMAIN:VERSION, not {text!r}") from None


def add_source(parser: argparse.ArgumentParser, references: bool) -> None:
    group = parser.add_argument_group("source")
    group.add_argument(
        "--saved-model", metavar="DIR", help="each of these flags names a format that a bare path also finds"
    )
    group.add_argument("--keras", metavar="FILE", help="a .keras or .h5 file, or an architecture in JSON")
    group.add_argument("--graphdef", "--input", metavar="FILE", help="a frozen .pb")
    group.add_argument("--checkpoint", metavar="FILE", help="a TF1 checkpoint's .meta file")
    group.add_argument("--tflite", metavar="FILE", help="a .tflite file")
    group.add_argument("--tfjs", metavar="FILE", help="a TensorFlow.js graph model's model.json")
    if references:
        group.add_argument("--onnx", metavar="FILE", help="another ONNX file; needs no TensorFlow")
        group.add_argument(
            "--reference", metavar="FILE.npz", help="a bundle from --save-reference; needs no TensorFlow"
        )
    group.add_argument(
        "--import",
        metavar="FILE_OR_MODULE",
        action="append",
        help="your Python code: custom layers, a Lambda's function, or build_model",
    )
    group.add_argument("--weights", metavar="FILE", help="the weights for a Keras architecture in JSON")
    group.add_argument("--any-size", action="store_true", help="free a Keras model's batch, height and width")
    group.add_argument("--inputs", metavar="NAMES", help="input tensors, each with an optional shape: x:0[1,64,64,3]")
    group.add_argument(
        "--outputs", metavar="NAMES", type=_names, help="output tensors; a graph's inputs follow from them"
    )
    group.add_argument("--tag", help="which of a SavedModel's graphs, if it has several")
    group.add_argument("--signature_def", metavar="NAME", help="the SavedModel's signature")
    group.add_argument(
        "--concrete_function", metavar="INDEX", type=int, help="use this trace of the SavedModel's __call__"
    )
    group.add_argument("--use-graph-names", action="store_true", help="keep a SavedModel's tensor names")
    group.add_argument("--trust-model", action="store_true", help="let a Keras file run the code in its Lambda layers")
    group.add_argument(
        "--load_op_libraries", metavar="FILES", type=_names, help="TensorFlow op libraries to load first"
    )
    group.add_argument("--ignore_default", metavar="NAMES", type=_names, help="make these optional inputs required")
    group.add_argument(
        "--use_default", metavar="NAMES", type=_names, help="fix these optional inputs at their defaults"
    )
    group.add_argument("--rename-inputs", metavar="NAMES", type=_names, help="new names, in the inputs' order")
    group.add_argument("--rename-outputs", metavar="NAMES", type=_names, help="new names, in the outputs' order")
    group.add_argument(
        "--inputs-as-nchw", metavar="NAMES", type=_names, help="the ONNX model takes these channels first"
    )
    group.add_argument(
        "--outputs-as-nchw", metavar="NAMES", type=_names, help="the ONNX model gives these channels first"
    )


def add_tf2onnx(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in tf2onnx.convert")
    group.add_argument("--opset", type=int, help="the version of ONNX's operators (default: tf2onnx's)")
    group.add_argument("--extra_opset", metavar="DOMAIN:VERSION", type=_opsets, help="further operator sets to use")
    group.add_argument("--large_model", action="store_true", help="write a zip, for a model over 2 GB")
    group.add_argument("--dequantize", action="store_true", help="remove a TFLite model's quantization")
    group.add_argument(
        "--custom-ops", metavar="OP[:DOMAIN],...", type=_names, help="keep these ops, in a custom domain"
    )
    group.add_argument("--continue_on_error", action="store_true", help="write the file even if other ops fail")
    group.add_argument("--output_frozen_graph", metavar="FILE", help="also write the frozen TensorFlow graph")


def add_target(parser: argparse.ArgumentParser, default: str, further: Sequence[str] = ()) -> None:
    others = f"; tf2onnx's {', '.join(name for name in further if name not in TARGETS)} also work" if further else ""
    parser.add_argument(
        "--target",
        choices=list(dict.fromkeys([*TARGETS, *further])),
        metavar="{" + ",".join(TARGETS) + "}",
        help=f"where the file will run (default: {default}){others}",
    )


def add_strategy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy",
        choices=list(STRATEGIES),
        help="how to write transposed convolutions (default: as the target needs)",
    )


def add_float16(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--float16",
        action="store_true",
        help="compute in float16 where that is safe for the --data or --range that you give",
    )


def add_stream(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stream", metavar="N", type=int, help="make an offline audio model take N steps in each call, with state"
    )


def add_repair(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--match",
        choices=MATCHES,
        help="whose result an ambiguous node gets (default: tensorflow for a file from tf2onnx, else ort)",
    )
    parser.add_argument("--fold", action="store_true", help="also make the whole model lean, as convert does")


def add_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--option",
        metavar="NAME=VALUE",
        type=_option,
        action="append",
        help="an option of the CUDA provider, or a session entry if NAME has a dot; repeat it for several",
    )


def add_provider(group: argparse._ActionsContainer) -> None:
    group.add_argument("--provider", choices=PROVIDERS, help="default: cuda when it works, else cpu")
    group.add_argument("--tf32", action="store_true", help="let CUDA use TF32; a check loosens its tolerances to match")
    add_option(group)


def add_values(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--range",
        metavar="[NAME=]LOW,HIGH",
        type=_range,
        action="append",
        default=[],
        help="the range of the inputs' values, onto which a picture's 0 to 1 is put",
    )
    group.add_argument(
        "--normalize",
        metavar="[NAME=]HOW",
        type=_named,
        action="append",
        default=[],
        help="how the model wants a file's values scaled: none, unit, zscore or percentile:LOW,HIGH; "
        "convert and fix record it in the model",
    )
    group.add_argument(
        "--value",
        metavar="NAME=VALUE",
        type=_value,
        action="append",
        default=[],
        help="an input's value, as in is_training=false; convert makes it a constant",
    )


def add_reading(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--reading",
        metavar="[OUTPUT=]KIND",
        type=_named,
        action="append",
        help="what an output holds, where its ops do not show it: labels, scores[:AXIS], logits, "
        "probabilities[:TOP] or values[:PEAK]",
    )


def add_running(parser: argparse.ArgumentParser) -> None:
    """Add the flags for running a model. They have no defaults, so that a command can tell whether they were given."""
    group = parser.add_argument_group("inputs and verdict")
    add_provider(group)
    group.add_argument(
        "--data",
        metavar="[NAME=]PATH",
        action="append",
        help="your own inputs: a file, folder or pattern of pictures, sounds, NIfTI, .npy or .npz",
    )
    group.add_argument(
        "--shape", metavar="[NAME=]N,H,W,C", type=_shape, action="append", default=[], help="the size to run at"
    )
    add_values(group)
    group.add_argument("--seed", type=int, help="for the random values (default: 0)")
    group.add_argument("--atol", type=float, help="default: by dtype, scaled to the output")
    group.add_argument("--rtol", type=float, help="default: by dtype")
    add_json(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="print the report as JSON, or write it to FILE"
    )


def add_checking(parser: argparse.ArgumentParser) -> None:
    add_running(parser)
    group = parser.add_argument_group("check")
    group.add_argument(
        "--min",
        metavar="[OUTPUT:]MEASURE=VALUE",
        type=_minimum,
        action="append",
        help=f"judge by a measure and not the tolerance, as in dice=0.98; there are {', '.join(MEASURES)}",
    )
    add_reading(group)
    group.add_argument("--repeat", metavar="N", type=int, help="run N times and say if the bits are equal")
    group.add_argument("--html", metavar="FILE", help="write a page with pictures of the worst files")
    group.add_argument("--save-reference", metavar="FILE.npz", help="store the inputs and the reference's outputs")
    group.add_argument("--no-before", action="store_true", help="leave out the row for stock tf2onnx")


def add_predicting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", action="store_true", help="write classes or a mask, in place of the values")
    parser.add_argument("--tile", metavar="N", type=int, help="the largest tile, with its halo (default: by --memory)")
    parser.add_argument("--memory", metavar="SIZE", default="2G", help="the memory to stay within (default: 2G)")
    parser.add_argument("--blend", action="store_true", help="blend windows where exact tiles cannot be had")
    parser.add_argument("--outputs", metavar="NAMES", type=_names, help="write only these outputs")
    parser.add_argument("--sample-rate", metavar="HZ", type=int, help="for a WAV that is not made from a sound")
    parser.add_argument("--threads", metavar="N", type=int, help="for the CPU (default: all cores)")
    add_values(parser)
    add_reading(parser)
    add_provider(parser)
