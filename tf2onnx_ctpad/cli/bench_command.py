"""`tf2onnx-ctpad bench`."""

from __future__ import annotations

import argparse

from tf2onnx_ctpad.benchmarking.bench import BenchReport, Variant, bench
from tf2onnx_ctpad.checking.comparison import Tolerance
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.graph.storage import load, save
from tf2onnx_ctpad.passes.pipeline import RewriteOptions
from tf2onnx_ctpad.runtime import sessions


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    settings = sessions.SessionSettings(sessions.choose_provider(args.provider), reproducible=False, tf32=args.tf32)
    loaded = load(args.model)
    arguments.protect(args, [*loaded.data_files()], in_place=args.model)
    rewrite, tolerance = RewriteOptions(match=args.match, fold=args.fold), Tolerance(args.atol, args.rtol, args.tf32)
    report, fastest = bench(
        loaded, rewrite, settings, arguments.input_options(args), tolerance, args.runs, terminal.step
    )
    if args.output:
        save(fastest, args.output)
    if not terminal.json(report.to_json()):
        _show(terminal, report)
        terminal.say(f"Fastest: {report.fastest}." + f" Wrote {args.output}" * bool(args.output))
    if sessions.uses_kernel(fastest):
        terminal.note("The fastest variant has that speed only with the kernel library registered.")
    if not report.gpu and any(v.name == report.fastest and v.layers_off_gpu for v in report.variants):
        terminal.warn("the fastest variant on this CPU has layers that CUDA would drop. For a GPU, use --provider cuda")
    return 0 if report.ok else 1


def _show(terminal: Terminal, report: BenchReport) -> None:
    shapes = ", ".join(f"{name}={shape}" for name, shape in report.shapes.items())
    terminal.say(f"Ran on {report.gpu or 'the CPU'} with {report.engine}. Inputs: {shapes}", "dim")
    baseline = next(variant.timing_ms.median for variant in report.variants if variant.timing_ms)
    columns = ["variant", "median", "middle half", "ratio", "nodes", "layers off GPU", "outputs", "note"]
    terminal.table(columns, (_cells(variant, baseline) for variant in report.variants))


def _cells(variant: Variant, baseline: float) -> list[str]:
    timing, times = variant.timing_ms, ["-"] * 3
    if timing:
        times = [
            f"{timing.median:.3f} ms",
            f"{timing.low:.3f} to {timing.high:.3f}",
            f"{timing.median / baseline:.2f}x",
        ]
    notes = [
        variant.skipped,
        variant.same_as and f"the same file as '{variant.same_as}'",
        variant.layers_fallen_back and f"{variant.layers_fallen_back} layer(s) got crop",
    ]
    verdict = {True: "agree", False: "DIFFER", None: "-"}[variant.agrees]
    return [
        variant.name,
        *times,
        str(variant.nodes),
        str(variant.layers_off_gpu),
        verdict,
        "; ".join(str(n) for n in notes if n),
    ]
