"""The launches and bytes of each target, beside stock's and those of a network written by hand. They are not times."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

import onnx
import tensorflow as tf
import tf2onnx.convert

from lab.cases import counted
from lab.cases.decoders import DECODERS
from lab.cases.yardsticks import yardstick
from lab.gpu import work
from lab.tables import print_table

_TARGETS = ("cuda", "cuda-nhwc")


def _write_stock(name: str, path: Path) -> None:
    source = counted.source(name)
    function = tf.function(lambda x: source(x, training=False), autograph=False)
    tf2onnx.convert.from_function(function, [tf.TensorSpec(source.input_shape, name="x")], output_path=str(path))


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for column in ("stock", "by hand"):
            Path(folder, column).mkdir()
        for name in counted.SHAPES:
            _write_stock(name, Path(folder, "stock", f"{name}.onnx"))
        for name in DECODERS:
            onnx.save(yardstick(name), Path(folder, "by hand", f"{name}.onnx"))
        for target in _TARGETS:
            counted.write(Path(folder, target), target)
        found = {}
        for column in ("stock", "by hand", *_TARGETS):
            paths = sorted(Path(folder, column).iterdir())
            works = work.count([(path, counted.SHAPES[path.stem]) for path in paths])
            found[column] = {path.stem: own for path, own in zip(paths, works, strict=True)}

    def cell(own: work.Work | None) -> str:
        return f"{own.launches} / {own.bytes / 1e6:.0f} / {own.copies}" if own else "-"

    def means(column: dict[str, work.Work], base: dict[str, work.Work]) -> str:
        pairs = [(column[name], base[name]) for name in base] if base.keys() <= column.keys() else []
        ratios = [[new.launches / old.launches for new, old in pairs], [new.bytes / old.bytes for new, old in pairs]]
        return " / ".join(f"{geometric_mean(own):.2f}" for own in ratios) if pairs else "-"

    rows = [[name, *(cell(column.get(name)) for column in found.values())] for name in counted.SHAPES]
    for base in ("stock", "by hand"):
        rows.append([f"mean ratio to {base}", *(means(column, found[base]) for column in found.values())])
    print("Launches / MB / copies in one run, counted on the CUDA provider without a GPU. These are not times.\n")
    print_table(["network", *found], rows)
