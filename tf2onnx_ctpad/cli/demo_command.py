"""`tf2onnx-ctpad demo`."""

from __future__ import annotations

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import scratch_beside, unused_stem, write_atomically
from tf2onnx_ctpad.converting import ConvertOptions, convert_source
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.load.spec import SourceObject
from tf2onnx_ctpad.load.startup import keep_tensorflow_off_the_gpu
from tf2onnx_ctpad.pipeline import Request
from tf2onnx_ctpad.runtime import serving
from tf2onnx_ctpad.validate.check import references
from tf2onnx_ctpad.validate.check.flow import CheckOptions, run_check
from tf2onnx_ctpad.validate.check.report import ModelRow
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

_COLUMNS = ("model", "converted by", "layers off GPU", "copies", "max error", "nodes", "time", "result")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    options = CheckOptions(serving.choose_settings(args.provider))
    terminal.step("Starting TensorFlow")
    keep_tensorflow_off_the_gpu()
    from tf2onnx_ctpad.cli import demo_networks

    picture = demo_networks.blobs()
    passed = True
    rows = []
    for title, network in (
        ("2D U-Net: off the GPU", demo_networks.balanced(demo_networks.unet((64, 64), width=8, depth=2), picture)),
        ("decoder: wrong", demo_networks.tiling_decoder()),
        ("3D U-Net: slow", demo_networks.instance_unet()),
    ):
        terminal.step(f"Converting {network.name}")
        result = convert_source(SourceObject("keras object", network), ConvertOptions(Request(verify=False)))
        ours = result.converted.model
        reference = references.from_opened(result.source, ours, Tf2onnxOptions())
        assert reference.before is not None
        before = replace(reference.before, make=functools.cache(reference.before.make))
        stock = before.make()
        report = run_check(OnnxModel(ours), replace(reference, before=before), options, terminal.step)
        for label, row, model in zip((title, ""), report.rows, (stock.proto, ours), strict=True):
            rows.append([label, *_cells(row, model)])
        passed &= report.passed
        if args.save:
            wanted = Path(args.save, network.name)
            stem = unused_stem(wanted, (".keras", ".onnx", ".stock.onnx", ".png"))
            _save(stem, network, ours, stock.proto)
            if len(rows) == len(report.rows):  # The README runs the first network on it.
                write_atomically(f"{stem}.png", demo_networks.as_png(picture))
            if stem != wanted:
                terminal.warn(f"files named {wanted} exist, so the demo's are saved as {stem}.keras and the like")
    terminal.table(_COLUMNS, rows)
    for line in report.setting(shows_inputs=False):
        terminal.say(line, "dim")
    return 0 if passed else 1


def _cells(row: ModelRow, model: ModelProto) -> list[str]:
    label, layers, copies, error, _, _, latency, verdict = row.cells()
    return [label, layers, copies, error, str(len(model.graph.node)), latency, verdict]


def _save(stem: Path, network: Any, ours: ModelProto, stock: ModelProto) -> None:
    write_atomically(f"{stem}.onnx", ours.SerializeToString())
    write_atomically(f"{stem}.stock.onnx", stock.SerializeToString())
    with scratch_beside(stem.with_suffix(".keras"), ".keras") as scratch:
        network.save(str(scratch))
        scratch.replace(stem.with_suffix(".keras"))
