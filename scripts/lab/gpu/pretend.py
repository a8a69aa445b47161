"""Running our CUDA branches without a GPU: on the real provider, with a cuDNN that only pretends.

Every value that such a run gives is wrong. It shows that the code gets to its end, and what it asks of cuDNN.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from tf2onnx_ctpad.placement import null_cuda
from tf2onnx_ctpad.runtime import availability

NAME = "a pretend GPU"
_PROLOGUE = """
import sys
from lab.gpu import pretend
from tf2onnx_ctpad.runtime import availability, serving, sessions
pretend.install({counts_launches})
"""


def install(counts_launches: bool = False) -> None:
    """Load the libraries into this process, for good. It must not have used CUDA yet."""
    sources = ["pretend_cudnn.c", "launches.c"] if counts_launches else ["pretend_cudnn.c"]
    for library in null_cuda.libraries([Path(__file__).with_name(name) for name in sources]).iterdir():
        ctypes.CDLL(str(library))
    # The product refuses a provider that does not compute, so that one test is switched off.
    vars(availability).update(cuda_problem=lambda: None, gpu_name=lambda: NAME)


def run(
    code: str, folder: Path, *arguments: str, counts_launches: bool = False
) -> tuple[subprocess.CompletedProcess[str], list[str]]:
    """Run Python `code` in `folder`. Return the process, and each cuDNN engine, capture and replay that it ran."""
    log = folder / "engines.log"
    log.write_text("")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
        "PRETEND_CUDNN_LOG": str(log),
    }
    command = [sys.executable, "-c", _PROLOGUE.format(counts_launches=counts_launches) + code, *arguments]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return process, log.read_text().split()
