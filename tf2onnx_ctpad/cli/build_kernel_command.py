"""`tf2onnx-ctpad build-kernel`. Only the path goes to standard output, so that a script can capture it."""

from __future__ import annotations

import argparse

from tf2onnx_ctpad.cli.reports import KERNEL_STATUS
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.kernel import build


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.step("Building the kernel library")
    library = build.kernel_library(ort_include=args.ort_include, cpu_only=args.cpu_only)
    if build.has_cuda(library):
        terminal.note(f"The library has the CPU and the CUDA kernel. {KERNEL_STATUS}")
    else:
        why = "as asked" if args.cpu_only else "since nvcc was not found. Put it on PATH, or install the `kernel` extra"
        terminal.note(f"The library has the CPU kernel alone, {why}.")
    terminal.stop_progress()
    print(library)
    return 0
