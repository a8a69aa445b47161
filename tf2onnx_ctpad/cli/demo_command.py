"""`tf2onnx-ctpad demo`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tf2onnx_ctpad.checking import references
from tf2onnx_ctpad.checking.flow import CheckOptions, run_check
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.reports import show_check
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import scratch_beside, write_atomically
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.runtime import sessions

_NETWORKS = {"2D U-Net, 64 x 64": (64, 64), "3D U-Net, 16 x 16 x 16": (16, 16, 16)}


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    options = CheckOptions(sessions.SessionSettings(sessions.choose_provider(args.provider)))
    terminal.step("Starting TensorFlow")
    arguments.start_tensorflow(args)
    from tf2onnx_ctpad.sources.loading import open_object
    from tf2onnx_ctpad.sources.networks import unet
    from tf2onnx_ctpad_handlers import driver

    passed = True
    for title, sizes in _NETWORKS.items():
        terminal.step(f"Converting the {title}")
        network = unet(sizes, width=8, depth=2)
        opened = open_object(network)
        model = driver.run(driver.from_frozen(opened.frozen), {}, "crop").model
        reference = references.from_opened(opened, model, {})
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
