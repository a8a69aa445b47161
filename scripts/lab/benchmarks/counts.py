"""The launches and bytes of each target, beside those of release 0.2.0. These are counts, not times."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

from lab.cases import counted
from lab.gpu import work
from lab.tables import print_table
from tf2onnx_ctpad.common.programs import execute

_RELEASE = "8144cc4"  # This is 0.2.0, which writes each network much as one would by hand.
_TARGETS = ("cuda", "cuda-nhwc")
_ROOT = Path(__file__).parents[3]


def _write_with_the_release(scratch: Path, folder: Path) -> None:
    tree = scratch / "release"
    tree.mkdir()
    execute(["git", "-C", _ROOT, "archive", "-o", tree / "all.tar", _RELEASE, "tf2onnx_ctpad", "handlers"])
    execute(["tar", "-xf", tree / "all.tar", "-C", tree])
    (tree / "handlers").rename(tree / "tf2onnx_ctpad_handlers")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(_ROOT / "scripts")])}
    command = [sys.executable, "-m", "lab.cases.counted", str(folder)]
    subprocess.run(command, cwd=tree, env=environment, check=True, capture_output=True)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scratch = Path(name)
        _write_with_the_release(scratch, scratch / "before")
        for target in _TARGETS:
            counted.write(scratch / target, target)
        before, *after = (
            work.count([(scratch / folder / f"{network}.onnx", shape) for network, shape in counted.SHAPES.items()])
            for folder in ("before", *_TARGETS)
        )
    rows = [
        [network, *(f"{item.launches} / {item.bytes / 1e6:.0f} / {item.copies}" for item in works)]
        for network, *works in zip(counted.SHAPES, before, *after, strict=True)
    ]
    means = ["1 / 1"]
    for works in after:
        pairs = list(zip(works, before, strict=True))
        launches = geometric_mean(new.launches / old.launches for new, old in pairs)
        means.append(f"{launches:.3f} / {geometric_mean(new.bytes / old.bytes for new, old in pairs):.3f}")
    print("Launches / MB / copies in one run, counted on the CUDA provider without a GPU. These are not times.\n")
    print_table(["network", "0.2.0", *_TARGETS], [*rows, ["geometric mean, as a ratio", *means]])
