"""`scripts/benchmark`: every figure is a ratio of things that were timed or counted side by side."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import sys
from importlib.metadata import version

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.runtime import availability, serving

_PARTS = (
    "networks",
    "decoders",
    "counts",
    "regressions",
    "architectures",
    "kernel",
    "scale",
    "tiles",
    "streams",
    "conversion",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--only", choices=_PARTS, help="run one part")
    parser.add_argument("--provider", choices=("cpu", "cuda"), default="cpu", help="for the networks and the decoders")
    parser.add_argument("--runs", type=int, default=100, help="timed runs of each model")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        serving.choose_settings(args.provider)
        device = availability.gpu_name() if args.provider == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
        ort = importlib.import_module("onnxruntime").__version__
        print(f"{device}; onnxruntime {ort}, tf2onnx {version('tf2onnx')}, TensorFlow {version('tensorflow')}\n")
        for part in [args.only] if args.only else _PARTS:
            importlib.import_module(f"lab.benchmarks.{part}").run(args)
    except CtpadError as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
