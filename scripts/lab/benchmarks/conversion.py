"""How conversion scales, with verification on: with the weights, and with the number of layers."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lab.tables import print_table
from tf2onnx_ctpad import check, convert
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.runtime.timing import interleaved


def decoder(layers: int, channels: int) -> tuple[Any, list[Any]]:
    random = np.random.default_rng(0)
    shape = (3, 3, channels, channels)
    weights = [tf.Variable(random.standard_normal(shape, np.float32) / (3 * channels**0.5)) for _ in range(layers)]
    scale, shift = (random.uniform(0.8, 1.2, channels).astype(np.float32) for _ in range(2))

    def function(x: Any) -> Any:
        for index, kernel in enumerate(weights):
            if index % 2:
                x = tf.nn.conv2d(x, kernel, 2, "SAME")
            else:
                x = tf.nn.conv2d_transpose(x, kernel, [1, 8, 8, channels], 2, "SAME")
            x = tf.tanh(x * scale + shift)
        return x

    return tf.function(function, autograph=False), [tf.TensorSpec([1, 4, 4, channels], name="x")]


def _memory(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def _measure(layers: int, channels: int, output: Path) -> None:
    """Run in a process of its own."""
    convert.from_function(*decoder(2, 2))
    function, signature = decoder(layers, channels)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _memory("VmRSS")
    convert.from_function(function, signature, output_path=output)
    added = _memory("VmHWM") - before
    if not check(output, tf.function(function, input_signature=signature), before=False).passed:
        raise CtpadError("the converted model differs from TensorFlow")
    print(json.dumps([layers * 36 * channels**2, added]))


def _peak_row(layers: int, channels: int, note: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, str(layers), str(channels), f"{folder}/m.onnx"]
        size, added = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return [
        f"Peak memory that `from_function` adds, for {size / 1e6:,.0f} MB of weights{note}",
        f"{added / size:.1f} times the weights",
    ]


def run(args: argparse.Namespace) -> None:
    calls = {str(count): partial(lambda count: convert.from_function(*decoder(count, 4)), count) for count in (50, 500)}
    few, many = (timing.median for timing in interleaved(calls, 3, warm_up=1).values())
    rows = [["`from_function` on 500 layers against 50", f"{many / few:.1f} times as long ({many / 1e3:.1f} s)"]]
    if sys.platform == "linux":
        rows += [_peak_row(20, 512, ""), _peak_row(16, 2048, " (too large to verify; it then passes `check`)")]
    print_table(["measure", "result"], rows)


if __name__ == "__main__":
    _measure(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
