"""`scripts/gpu_check`: the project's own validation on a GPU machine, which needs no TensorFlow."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from lab.gpu import gpu_cases
from lab.gpu.gpu_cases import Case
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.kernel import build, toolchain
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.kernel.library import kernel_library

Results = dict[str, list[str]]  # each check's faults


def pack(path: Path) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from lab.cases.networks import NETWORKS
    from lab.gpu import gpu_pack

    cases = [*map(gpu_pack.layer_case, gpu_pack.LAYER_SEEDS), *map(gpu_pack.network_case, NETWORKS)]
    gpu_cases.save(cases, path)
    print(f"Wrote {len(cases)} cases to {path} ({path.stat().st_size / 1e6:.1f} MB)")


def _installed(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


def _where(gpu: str | None) -> str:
    return gpu or "the CPU (a rehearsal: no GPU result)"


def with_onnxruntime(cases: list[Case], device: str, runs: int) -> Results:
    if not _installed("onnx", "onnxruntime"):
        raise CtpadError("onnx and onnxruntime are not both installed")
    from lab.gpu import gpu_onnxruntime
    from tf2onnx_ctpad.runtime import sessions

    sessions.choose_settings(device)
    version = importlib.import_module("onnxruntime").__version__
    print(f"## onnxruntime {version} on {_where(sessions.gpu_name() if device == 'cuda' else None)}, TF32 off\n")
    strategies = list(gpu_onnxruntime.STRATEGIES)
    try:
        if not facts_of(kernel_library(cpu_only=device == "cpu")).has_cuda and device == "cuda":
            raise CtpadError("nvcc was not found")
    except CtpadError as error:
        print(f"NOT CHECKED: the kernel as an op: {error}\n")
        strategies.remove("kernel")
    faults = {(case.name, name): gpu_onnxruntime.faults(case, name, device) for case in cases for name in strategies}
    gpu_onnxruntime.show_timings(cases, strategies, device, runs, {key for key, found in faults.items() if found})
    return {f"onnxruntime, {case}, {name}": found for (case, name), found in faults.items()}


def with_torch(cases: list[Case], device: str, runs: int) -> Results:
    if not _installed("torch"):
        raise CtpadError("PyTorch is not installed")
    import torch

    from lab.gpu import gpu_torch

    if device == "cuda" and not torch.cuda.is_available():
        raise CtpadError("PyTorch finds no GPU")
    gpu_torch.configure()
    gpu = f"{torch.cuda.get_device_name()} with cuDNN {torch.backends.cudnn.version()}" if device == "cuda" else None
    print(f"## PyTorch {torch.__version__} on {_where(gpu)}, TF32 off\n")
    print("This runs the emitted layers and the kernel's C entry point. It says nothing of onnxruntime's placement.\n")
    results = {
        f"PyTorch, {case.name}, {name}": gpu_torch.emitted_faults(case, name, device)
        for case in cases
        for name in case.steps
    }
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        try:
            tools = toolchain.find_toolchain(cpu_only=device == "cpu")
            if device == "cuda" and tools.nvcc is None:
                raise CtpadError("nvcc was not found")
        except CtpadError as error:
            print(f"NOT CHECKED: the kernel: {error}\n")
            return results
        try:
            build.compile_library(tools, library)
        except CtpadError as error:
            return results | {"kernel, build": [str(error)]}
        results |= {
            f"kernel, {case.name}": gpu_torch.kernel_faults(case, library, device) for case in cases if case.layer
        }
        results["kernel, decoder layers"] = gpu_torch.race_cudnn(library, device, runs)
    return results


def run(args: argparse.Namespace) -> int:
    cases, results, absent = gpu_cases.load(args.bundle), Results(), []
    for name, engine in (("onnxruntime", with_onnxruntime), ("torch", with_torch)):
        if args.engine in (None, name):
            try:
                results |= engine(cases, "cpu" if args.rehearse else "cuda", args.runs)
            except CtpadError as error:
                absent.append(f"{name}: {error}")
    if not results:
        raise CtpadError(f"no engine can run here. {'; '.join(absent)}")
    for reason in absent:
        print(f"NOT CHECKED with {reason}")
    failed = {name: faults for name, faults in results.items() if faults}
    for name, faults in failed.items():
        print(f"FAILED {name}: {'; '.join(faults)}")
    print(f"{len(results) - len(failed)} passed, {len(failed)} failed")
    return int(bool(failed))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    parser.add_argument("action", choices=("pack", "run"))
    parser.add_argument("bundle", nargs="?", type=Path, default=Path("gpu_bundle.zip"))
    parser.add_argument("--engine", choices=("onnxruntime", "torch"), help="default: each one that has a GPU")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, to exercise this code")
    parser.add_argument("--runs", type=int, default=30, help="timed runs")
    args = parser.parse_args(argv)
    try:
        if args.action == "run":
            return run(args)
        pack(args.bundle)
    except CtpadError as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
