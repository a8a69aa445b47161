"""Running our CUDA branches without a GPU: on the real provider, with a cuDNN that only pretends.

Every value that such a run gives is wrong. It shows that the code gets to its end, and what it asks of cuDNN.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from tf2onnx_ctpad.placement import null_cuda

NAME = "a pretend GPU"
# The product refuses a provider that does not compute, so the child switches that one test off.
_PROLOGUE = f"""
import sys
from tf2onnx_ctpad.runtime import sessions
sessions.cuda_problem = lambda: None
sessions.gpu_name = lambda: {NAME!r}
"""


def run(code: str, folder: Path, *arguments: str) -> tuple[subprocess.CompletedProcess[str], list[str]]:
    """Run Python `code` in `folder`. Return the process, and the kind of each cuDNN engine that it ran."""
    log = folder / "engines.log"
    log.write_text("")
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(null_cuda.libraries([Path(__file__).with_name("pretend_cudnn.c")])),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PRETEND_CUDNN_LOG": str(log),
    }
    command = [sys.executable, "-c", _PROLOGUE + code, *arguments]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return process, log.read_text().split()
