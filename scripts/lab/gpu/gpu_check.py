"""`scripts/gpu_check`: the project's own validation on a GPU machine, which needs no TensorFlow and no network."""

from __future__ import annotations

import argparse
import os
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from lab.gpu import gpu_cases, gpu_jobs, supervisor
from lab.gpu.gpu_report import Mode, Report, Status
from tf2onnx_ctpad.common.files import write_atomically
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.kernel.library import kernel_library


def pack(path: Path, models: Path | None) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from lab.gpu import gpu_pack, gpu_pack_published

    published = gpu_pack_published.published_cases(models) if models else []
    cases = [*gpu_pack.default_cases(), *published]
    gpu_cases.save(cases, path, gpu_cases.SIZE_LIMIT_WITH_PUBLISHED_MODELS if published else gpu_cases.SIZE_LIMIT)
    print(f"Wrote {len(cases)} cases to {path} ({path.stat().st_size / 1e6:.1f} MB)")


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.deadline
    if args.runs < 1 or not args.deadline > 0:
        raise CtpadError("--runs and --deadline must be above 0")
    guard_outputs([], [args.bundle], [args.json])
    report = Report(args.mode)
    jobs = gpu_jobs.plan(gpu_cases.load(args.bundle), args.mode, args.runs)

    def write() -> None:
        if args.json:
            write_atomically(args.json, report.to_json().encode())

    write()
    print(f"This is {args.mode.value}.", flush=True)
    with ExitStack() as stack:
        if args.mode is Mode.GPU:  # nvcc takes a minute, which the first jobs can use.
            stack.callback(supervisor.stop, supervisor.in_background(_build_kernel))
        for entry in supervisor.supervised([job for job in jobs if args.engine in (None, job.engine)], deadline):
            report.add(entry)
            write()
    if not report.count(Status.PASSED) and not report.count(Status.FAILED):
        raise CtpadError(f"no engine can run here: {'; '.join(report.reasons_for_not_checking())}")
    report.finish()
    write()
    return int(bool(report.count(Status.FAILED)))


def _build_kernel() -> None:
    with suppress(CtpadError):  # The jobs that need it will report the cause.
        kernel_library()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    parser.add_argument("action", choices=("pack", "run"))
    parser.add_argument("bundle", nargs="?", type=Path, default=Path("gpu_bundle.zip"))
    parser.add_argument("--models", type=Path, metavar="DIR", help="for pack: add the published models in this folder")
    parser.add_argument("--engine", choices=("onnxruntime", "torch"), help="default: each one that has a GPU")
    modes = parser.add_mutually_exclusive_group()
    for flag, mode, text in (
        ("--rehearse", Mode.REHEARSAL, "run on the CPU, to exercise this code and see the values there"),
        ("--pretend", Mode.PRETEND, "run the CUDA provider on libraries that compute nothing, and judge no values"),
    ):
        modes.add_argument(flag, dest="mode", action="store_const", const=mode, default=Mode.GPU, help=text)
    parser.add_argument("--runs", type=int, default=30, help="timed runs")
    parser.add_argument("--deadline", type=float, default=540, metavar="SECONDS", help="when to stop (default: 540)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report here, after each result")
    args = parser.parse_args(argv)
    try:
        if args.action == "run":
            return run(args)
        pack(args.bundle, args.models)
    except CtpadError as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
