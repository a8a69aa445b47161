"""`tf2onnx-ctpad bench`."""

from __future__ import annotations

import argparse

from tf2onnx_ctpad.benchmarking.bench import BenchReport, Variant, bench
from tf2onnx_ctpad.checking.comparison import Tolerance
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.files import refuse_overwrites
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.storage import load, save
from tf2onnx_ctpad.passes.job import fix_options
from tf2onnx_ctpad.runtime import sessions


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    settings = arguments.session_settings(args)
    if args.tf32 and args.no_tf32:
        raise CtpadError("give --tf32 or --no-tf32, not both")
    if settings.provider == "cpu":
        arguments.warn_if_given(args, ["--no-tf32"], "on the CPU")
    loaded = load(args.model)
    inputs = arguments.input_options(args)
    reports = arguments.report_files(args)
    loaded.protect(args.output, reports)
    refuse_overwrites([args.output, *reports], inputs.files())
    rewrite = fix_options(match=args.match, fold=args.fold)
    tolerance = Tolerance(args.atol, args.rtol, args.tf32)
    report, fastest = bench(loaded, rewrite, settings, inputs, tolerance, args.runs, not args.no_tf32, terminal.step)
    if args.output:
        save(fastest, args.output)
    if not terminal.json(report.to_json()):
        _show(terminal, report)
        written = f" Wrote {args.output}" if args.output else ""
        terminal.say(f"Fastest: {report.fastest}.{written}")
    if uses_kernel(fastest.model):
        terminal.note("The fastest variant has that speed only with the kernel library registered.")
    if not report.gpu and any(v.name == report.fastest and v.layers_off_gpu for v in report.variants):
        terminal.warn("the fastest variant on this CPU has layers that CUDA would drop. For a GPU, use --provider cuda")
    return 0 if report.ok else 1


def _described(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name}={shape}" for name, shape in shapes.items())


def _show(terminal: Terminal, report: BenchReport) -> None:
    terminal.say(f"Ran on {report.gpu or 'the CPU'} with {report.engine}. Inputs: {_described(report.shapes)}", "dim")
    if report.why_cpu:
        terminal.say(f"CUDA was not used: {report.why_cpu}.", "dim")
    options = ", ".join(f"{name}={value}" for name, value in report.options.items()) or "onnxruntime's defaults"
    terminal.say(f"Timed with {options}, and {sessions.KEEP_INT8}=1.", "dim")
    if report.other_shapes:
        terminal.say(
            f"'alternating' is the mean of a run at that size and one at {_described(report.other_shapes)}.", "dim"
        )
    baseline = next(variant.timing_ms.median for variant in report.variants if variant.timing_ms)
    columns = ["variant", "median", "middle half", "ratio", "alternating", "nodes", "layers off GPU", "outputs", "note"]
    terminal.table(columns, (_cells(variant, baseline) for variant in report.variants))


def _cells(variant: Variant, baseline: float) -> list[str]:
    timing = variant.timing_ms
    times = ["-"] * 3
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
        f"{variant.alternating_ms.median:.3f} ms" if variant.alternating_ms else "-",
        str(variant.nodes),
        str(variant.layers_off_gpu),
        verdict,
        "; ".join(str(n) for n in notes if n),
    ]
