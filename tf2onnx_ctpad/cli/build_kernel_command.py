"""`tf2onnx-ctpad build-kernel`. Only the path goes to standard output, so that a script can capture it."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from tf2onnx_ctpad.cli.reports import KERNEL_STATUS
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import write_atomically
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.kernel.facts import facts_of, requirements
from tf2onnx_ctpad.kernel.library import VARIABLE, kernel_library
from tf2onnx_ctpad.kernel.toolchain import find_nvcc


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.step("Building the kernel library")
    library = kernel_library(cpu_only=args.cpu_only)
    facts = facts_of(library)
    if os.environ.get(VARIABLE):
        terminal.note(f"Nothing was built, since {VARIABLE} names a library.")
    if facts.has_cuda:
        terminal.note(f"The library, of version {facts.version}, has the CPU and the CUDA kernel. {KERNEL_STATUS}")
    else:
        terminal.note(f"The library, of version {facts.version}, has the CPU kernel alone{_why_no_cuda(args)}.")
    if args.output:
        terminal.note(f"A machine needs: {'; '.join(requirements(library))}.")
        terminal.note(f"There, set {VARIABLE} to the file, or register it with onnxruntime yourself.")
        copy = Path(args.output, library.name).absolute()
        guard_outputs([copy], [library])
        write_atomically(copy, library.read_bytes())
        library = copy
    terminal.stop_progress()
    print(library)
    return 0


def _why_no_cuda(args: argparse.Namespace) -> str:
    if os.environ.get(VARIABLE):
        return ""
    if args.cpu_only:
        return ", as asked"
    if find_nvcc():
        return ", since nvcc has no C++ compiler to work with. Install g++"
    return ", since nvcc was not found. Put it on PATH, or install the `kernel` extra"
