"""`tf2onnx-ctpad predict`."""

from __future__ import annotations

import argparse

from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.storage import load
from tf2onnx_ctpad.prediction.files import predict_files
from tf2onnx_ctpad.prediction.predicting import Prediction, Predictor
from tf2onnx_ctpad.validate.inputs import InputOptions


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    if args.reading and not args.labels:
        raise CtpadError("--reading needs --labels")
    if args.sample_rate is not None and args.sample_rate < 1:
        raise CtpadError("--sample-rate must be at least 1")
    data = arguments.given_data(args.data)
    inputs = InputOptions({}, dict(args.range), dict(args.value), data, normalize=arguments.normalizations(args))
    serving = {
        "provider": args.provider or "auto",
        "threads": args.threads,
        "tf32": args.tf32,
        "options": dict(args.option or ()),
    }
    request = Prediction(
        args.tile, args.memory, args.blend, args.labels, dict(args.reading or ()), inputs, serving, args.outputs or ()
    )
    predictor = Predictor(load(args.model), request)
    for line in predict_files(predictor, args.output, args.sample_rate, terminal.step):
        terminal.say(f"{line}.", "" if line.startswith("Wrote") else "dim")
    if passed_over := inputs.passed_over():
        terminal.say(f"{len(passed_over)} file(s) were passed over, which are no data, such as {passed_over[0]}.")
    return 0
