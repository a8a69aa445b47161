"""Op counts, launches and bytes against those in `recorded.json`, which may not get worse. These are not times.

After a change that improves them: PYTHONPATH=scripts python -m lab.benchmarks.regressions record
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from lab.benchmarks.architectures import environment_for, seeded_source
from lab.cases import counted
from lab.cases.architectures import ARCHITECTURES
from lab.gpu import work
from lab.tables import print_table
from tf2onnx_ctpad import CtpadError, convert
from tf2onnx_ctpad.ir.nodes import all_nodes

RECORD = Path(__file__).with_name("recorded.json")
Figures = dict[str, dict[str, Any]]


def network_figures() -> Figures:
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for target in ("cuda", "cuda-nhwc"):
            counted.write(Path(name, target), target)
            jobs = [(Path(name, target, f"{network}.onnx"), shape) for network, shape in counted.SHAPES.items()]
            for network, found in zip(counted.SHAPES, work.count(jobs), strict=True):
                figures[f"{network}, {target}"] = found._asdict()
    return figures


def _print_op_counts(keras: int) -> None:
    import tensorflow as tf

    figures: Figures = {}
    for name, architecture in ARCHITECTURES.items():
        if architecture.keras == keras:
            source, signature = seeded_source(architecture), [tf.TensorSpec([None, *architecture.shape], name="x")]
            function = tf.function(lambda x, source=source: source(x, training=False))
            model = convert.from_function(function, signature, verify=False)[0]
            ops = Counter(node.op_type for node in all_nodes(model) if node.op_type != "Constant")
            figures[name] = {"nodes": ops.total(), "ops": dict(sorted(ops.items()))}
    print(json.dumps(figures))


def all_figures() -> Figures:
    figures = network_figures()
    for keras in (2, 3):  # Each Keras needs a process of its own.
        command = [sys.executable, "-m", "lab.benchmarks.regressions", str(keras)]
        output = subprocess.check_output(command, env=environment_for(keras), stderr=subprocess.DEVNULL)
        figures |= json.loads(output.splitlines()[-1])
    return figures


def changes(figures: Figures) -> list[tuple[str, str, int, int]]:
    recorded = json.loads(RECORD.read_text())
    pairs = ((name, key, recorded[name][key], value) for name, own in figures.items() for key, value in own.items())
    return [(name, key, old, new) for name, key, old, new in pairs if key != "ops" and old != new]


def run(args: argparse.Namespace) -> None:
    changed = changes(all_figures())
    print_table(["model", "figure", "recorded", "now"], [list(map(str, row)) for row in changed])
    if worse := [f"{name} ({key})" for name, key, old, new in changed if new > old]:
        raise CtpadError(f"these are worse than {RECORD.name} has them: {'; '.join(worse)}")


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if sys.argv[1] == "record":
        lines = [f"{json.dumps(name)}: {json.dumps(own)}" for name, own in all_figures().items()]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        _print_op_counts(int(sys.argv[1]))
