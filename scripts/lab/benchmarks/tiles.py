"""`predict` in tiles against one whole run, and its time and memory on large TIFFs."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tifffile

from lab.benchmarks.scale import command
from lab.tables import print_table
from tf2onnx_ctpad import convert, predict, session
from tf2onnx_ctpad.cli.demo_networks import unet
from tf2onnx_ctpad.runtime.timing import interleaved

_SIDE, _TILE = 3072, 640


def slide(path: Path, megapixels: int) -> Path:
    side = round((megapixels * 1e6) ** 0.5)
    tile = np.random.default_rng(0).integers(0, 4096, (512, 512), np.uint16)
    tiles = (tile for _ in range((-(-side // 512)) ** 2))
    tifffile.imwrite(path, tiles, shape=(side, side), dtype=np.uint16, tile=tile.shape, compression="zlib")
    return path


def run(args: argparse.Namespace) -> None:
    model = convert.from_keras(unet((64, 64), depth=3), any_size=True, target="cpu", normalize="percentile:1,99.8")[0]
    x = np.random.default_rng(0).random((1, _SIDE, _SIDE, 1), np.float32)
    calls = {
        "whole": lambda: session(model, "cpu").run(None, {model.graph.input[0].name: x})[0],
        "tiles": lambda: next(iter(predict(model, x, tile=_TILE, normalize="none", provider="cpu").values())),
    }
    error = np.abs(calls["tiles"]() - calls["whole"]()).max()
    whole, tiles = (timing.median for timing in interleaved(calls, 3, warm_up=0).values())
    rows = [
        [
            f"A U-Net on {_SIDE:,} x {_SIDE:,}, in tiles of at most {_TILE}",
            f"{tiles / whole:.2f} of the whole run's time, with an error of {error:.1g}",
        ]
    ]
    with tempfile.TemporaryDirectory() as name:
        onnx.save(model, path := Path(name, "unet.onnx"))
        mask = partial(command, "predict", path, "-o", Path(name, "mask.tif"), "--labels", "--memory", "1G")
        (short, _), (long, peak) = (mask(slide(Path(name, f"{count}.tif"), count)) for count in (10, 100))
    rows.append(
        [
            "A tiled TIFF of 100 megapixels to a mask, with `--memory 1G`",
            f"{peak:.0f} MB at its peak, and {long / short:.1f} times as long as 10 megapixels",
        ]
    )
    print_table(["measure", "result"], rows)
