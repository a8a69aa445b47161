"""Running ONNX files through the CUDA provider's host code, on pretend libraries, to hold their output shapes.

    python -m lab.gpu.host_code FOLDER

Each FOLDER/NAME.onnx has its input "x" and TensorFlow's output "y" in FOLDER/NAME.npz. No values are computed, but the
provider's kernels check their ranks, types and attributes as they would on a GPU. It needs no TensorFlow.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from lab.gpu import pretend
from lab.gpu.gpu_report import Entry, Status
from lab.gpu.supervisor import Job, supervised
from tf2onnx_ctpad.errors import require
from tf2onnx_ctpad.ir.nodes import all_nodes, is_op
from tf2onnx_ctpad.runtime.availability import CUDA
from tf2onnx_ctpad.runtime.cuda_graphs import SIZED_BY_VALUES

_install_once = cache(pretend.install)


def _run(path: Path) -> Iterator[Entry]:
    """The session is onnxruntime's own, with default options and without our kernel library, as a user's would be."""
    _install_once()
    onnxruntime = require("onnxruntime")
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(path, providers=[CUDA], enable_fallback=0)
    if any(is_op(node, *SIZED_BY_VALUES) for node in all_nodes(onnx.load(path))):
        yield Entry(
            path.stem, Status.NOT_CHECKED, "it loads, but its sizes depend on values, and none are computed here"
        )
        return
    stored = np.load(path.with_suffix(".npz"))
    if CUDA not in session.get_providers():
        yield Entry(path.stem, Status.FAILED, "the CUDA provider did not load")
        return
    actual, expected = session.run(None, {"x": stored["x"]})[0].shape, stored["y"].shape
    status = Status.PASSED if actual == expected else Status.FAILED
    yield Entry(path.stem, status, f"its output has shape {actual}, and TensorFlow's has {expected}")


def main(folder: str) -> int:
    jobs = [Job(path.stem, "onnxruntime", partial(_run, path)) for path in sorted(Path(folder).glob("*.onnx"))]
    counts: Counter[Status] = Counter()
    for entry in supervised(jobs, math.inf):
        counts[entry.status] += 1
        if entry.status is not Status.PASSED:
            print(f"{entry.status.value.upper()} {entry.name}: {entry.message[-300:]}")
    print(f"{counts[Status.PASSED]} passed, {counts[Status.FAILED]} failed, {counts[Status.NOT_CHECKED]} skipped")
    return int(bool(counts[Status.FAILED]) or not counts[Status.PASSED])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
