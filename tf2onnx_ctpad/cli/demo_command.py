"""`tf2onnx-ctpad demo`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tf2onnx_ctpad.checking import references
from tf2onnx_ctpad.checking.flow import CheckOptions, run_check
from tf2onnx_ctpad.cli.reports import show_check
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import scratch_beside, write_atomically
from tf2onnx_ctpad.converting.flow import ConvertOptions, convert_source
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.sources.spec import SourceObject
from tf2onnx_ctpad.sources.startup import keep_tensorflow_off_the_gpu

_NETWORKS = {"2D U-Net, 64 x 64": (64, 64), "3D U-Net, 16 x 16 x 16": (16, 16, 16)}


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    options = CheckOptions(sessions.choose_settings(args.provider))
    terminal.step("Starting TensorFlow")
    keep_tensorflow_off_the_gpu()
    from tf2onnx_ctpad.sources.networks import unet

    passed = True
    for title, sizes in _NETWORKS.items():
        terminal.step(f"Converting the {title}")
        network = unet(sizes, width=8, depth=2)
        result = convert_source(SourceObject("keras object", network), ConvertOptions(verify=False))
        model = result.converted.model
        reference = references.from_opened(result.source, model, {})
        report = run_check(OnnxFile(model), reference, options, terminal.step)
        terminal.say(title, "bold")
        show_check(terminal, report)
        terminal.say()
        passed &= report.passed
        if args.save and reference.before:
            stem = Path(args.save, network.name)
            write_atomically(f"{stem}.onnx", model.SerializeToString())
            write_atomically(f"{stem}.stock.onnx", reference.before.make().model.SerializeToString())
            with scratch_beside(stem.with_suffix(".keras"), ".keras") as scratch:
                network.save(str(scratch))
                scratch.replace(stem.with_suffix(".keras"))
    return 0 if passed else 1
