"""How the commands scale: with the number of layers and of files, and with weights that do not fit in a protobuf."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper
from PIL import Image

from lab.cases.onnx_layers import layer_model, make_model, random_array
from lab.tables import print_table
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.ir.external import point_at
from tf2onnx_ctpad.runtime.timing import interleaved

# A child's peak starts at its parent's size, so a small process in between does the measuring.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_TWO_RUNS = """
import numpy, sys, tf2onnx_ctpad, tf2onnx_ctpad.cli.check_command
x = numpy.ones((1, 3, int(sys.argv[2]), int(sys.argv[2])), "f")
sessions = [tf2onnx_ctpad.session(sys.argv[1], "cpu") for _ in range(2)]
outputs = [session.run(None, {"x": x}) for session in sessions]
"""


def chain(layers: int, channels: int = 2) -> ModelProto:
    nodes = [
        helper.make_node("ConvTranspose", [f"v{i}", f"w{i}"], [f"v{i + 1}"], pads=[0, 0, 1, 1]) for i in range(layers)
    ]
    weights = {f"w{i}": random_array([2, 2, 2, 2], i) for i in range(layers)}
    return make_model(nodes, {"v0": [1, channels, 4, 4]}, {f"v{layers}": 4}, weights)


def bidirectional_chain(layers: int) -> ModelProto:
    """Each layer is two GRUs, of which one reads its input flipped, as exporters write it."""
    numbers = {"one": 1, "zero": 0, "last": -1, "before_first": -(2**62)}
    weights = {name: np.array([number], np.int64) for name, number in numbers.items()}
    flip, nodes = ["last", "before_first", "zero", "last"], []
    for i in range(layers):
        nodes.append(helper.make_node("Slice", [f"v{i}", *flip], [f"flipped{i}"]))
        for side, source in (("f", f"v{i}"), ("b", f"flipped{i}")):
            w, r, y = (f"{side}{role}{i}" for role in "wry")
            weights |= {w: random_array([1, 6, 4], len(weights)), r: random_array([1, 6, 2], len(weights) + 1)}
            nodes.append(helper.make_node("GRU", [source, w, r], [y], hidden_size=2))
            nodes.append(helper.make_node("Squeeze", [y, "one"], [f"{side}{i}"]))
        nodes.append(helper.make_node("Slice", [f"b{i}", *flip], [f"ordered{i}"]))
        nodes.append(helper.make_node("Concat", [f"f{i}", f"ordered{i}"], [f"v{i + 1}"], axis=2))
    return make_model(nodes, {"v0": ["time", "batch", 4]}, {f"v{layers}": 3}, weights)


def growth_row(label: str, make: Callable[[int], ModelProto], layers: int, fold: bool) -> list[str]:
    calls = {str(count): partial(fix, make(count), fold=fold, verify=False) for count in (layers, 10 * layers)}
    few, many = (timing.median for timing in interleaved(calls, 3, warm_up=1).values())
    return [
        f"`fix {'--fold ' * fold}--no-verify` on {10 * layers:,} {label} against {layers}",
        f"{many / few:.1f} times as long ({many / 1e3:.2f} s)",
    ]


def write_huge(path: Path, layers: int = 9, channels: int = 4096) -> int:
    """Return the size of the weights, which are zeros in a sparse file."""
    model, size = chain(layers, channels), channels * channels * 16
    for index, tensor in enumerate(model.graph.initializer):
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=TensorProto.FLOAT, dims=[channels, channels, 2, 2]))
        point_at(tensor, location="weights.bin", offset=index * size, length=size)
    with path.with_name("weights.bin").open("wb") as stream:
        stream.truncate(layers * size)
    path.write_bytes(model.SerializeToString())
    return layers * size


def command(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of one run of the tool."""
    start = time.perf_counter()
    peak = peak_of([sys.executable, "-m", "tf2onnx_ctpad", *map(str, arguments)])
    return time.perf_counter() - start, peak


def peak_of(program: list[str]) -> float:
    peak = int(subprocess.check_output([sys.executable, "-S", "-c", _MEASURE, *program]))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def peak_of_checking(folder: Path, count: int) -> float:
    """Both sides are one small ONNX layer, so that TensorFlow's own memory hides no growth."""
    model, images = folder / "layer.onnx", folder / str(count)
    onnx.save(layer_model([1, 1, 256, 256], random_array([1, 3, 3, 3]), strides=[2, 2], pads=[0, 0, 1, 1]), model)
    images.mkdir()
    for seed in range(count):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (256, 256), np.uint8)).save(images / f"{seed}.png")
    return command("check", model, model, "--data", images, "--min", "dice=0.98", "--html", folder / "report.html")[1]


def peaks_on_one_picture(folder: Path, megapixels: int) -> list[str]:
    """`check` of a model with four classes, beside a process that only holds both sessions and their outputs."""
    side, model, picture = round((megapixels * 1e6) ** 0.5), folder / "classes.onnx", folder / f"{megapixels}.jpg"
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Softmax", ["c"], ["y"], axis=1)]
    onnx.save(make_model(nodes, {"x": [1, 3, "h", "w"]}, {"y": 4}, {"w": random_array([4, 3, 1, 1])}), model)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(picture)
    checked = command("check", model, model, "--data", picture, "--min", "dice=0.98", "--html", folder / "r.html")[1]
    runs, output = peak_of([sys.executable, "-c", _TWO_RUNS, str(model), str(side)]), side * side * 16 / 1e6
    return [
        f"`check` on {megapixels} megapixel(s), with an output of {output:.0f} MB",
        f"{checked:.0f} MB at its peak: {(checked - runs) / output:.1f} outputs beyond the two runs' {runs:.0f}",
    ]


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = write_huge(folder / "huge.onnx")
        _, peak = command("fix", folder / "huge.onnx", "-o", folder / "elsewhere" / "fixed.onnx")
        onnx.save(fix(chain(5)), folder / "small.onnx")
        quick, whole = (
            median(command("audit", folder / "small.onnx", *flags)[0] for _ in range(5)) for flags in (["--quick"], [])
        )
        growth = peak_of_checking(folder, 500) / (base := peak_of_checking(folder, 50))
        pictures = [peaks_on_one_picture(folder, megapixels) for megapixels in (1, 10)]
    rows = [
        growth_row("layers", chain, 500, fold=False),
        growth_row("layers", chain, 100, fold=True),
        growth_row("bidirectional layers", bidirectional_chain, 20, fold=True),
        [f"`fix` on {size / 1e9:.1f} GB of external weights, into another folder", f"{peak:.0f} MB at its peak"],
        ["`audit` on a small file, whole command", f"{whole:.2f} s, and {quick:.2f} s with `--quick`"],
        ["`check` on 500 images of 256 x 256 against 50", f"{growth:.2f} times the peak memory ({base:.0f} MB)"],
        *pictures,
    ]
    print_table(["measure", "result"], rows)
