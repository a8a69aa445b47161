"""`tf2onnx-ctpad bench`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from tf2onnx_ctpad.bench.bench import BenchOptions, BenchReport, bench
from tf2onnx_ctpad.bench.race import Result
from tf2onnx_ctpad.cli import arguments
from tf2onnx_ctpad.cli.gains import fold_sentence
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.options import describe
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.conv_transpose.wrong_side import keep_original, restored_notice
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.fixing import fix_request
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.storage import load, save
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.runtime import serving
from tf2onnx_ctpad.targets import Feature
from tf2onnx_ctpad.validate.comparison import Tolerance

_VERDICTS = {True: "agree", False: "DIFFER", None: "-"}


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    settings = arguments.session_settings(args)
    if args.tf32 and args.no_tf32:
        raise CtpadError("give --tf32 or --no-tf32, not both")
    if settings.provider == "cpu":
        arguments.warn_if_given(args, ["--no-tf32"], "on the CPU")
    serving.warn_of_ignored_options(settings)
    loaded = load(args.model)
    inputs = arguments.input_options(args)
    guard_outputs([args.output], [*loaded.data_files(), *inputs.files()], arguments.report_files(args), args.model)
    options = BenchOptions(
        fix_request(loaded.proto, match=args.match, fold=args.fold),
        settings,
        inputs,
        Tolerance(args.atol, args.rtol, settings.tf32),
        args.runs,
        times_tf32=not args.no_tf32,
        output=args.output,
    )
    with blaming_damage(loaded.proto):
        report, fastest = bench(loaded, options, terminal.step)
    command = f"tf2onnx-ctpad bench {shell_word(args.model)} --fold"
    gain = None if args.fold or args.json == "-" else fold_sentence(loaded, command)
    if args.output:
        if kept := keep_original(loaded, args.output, args.match):
            terminal.note(kept)
        save(fastest, args.output)
    if not terminal.json(report.to_json()):
        _show(terminal, report)
        _show_outcome(terminal, report, args.output)
        if gain:
            terminal.say(gain)
    if notice := restored_notice(loaded.proto, options.request.match):
        terminal.note(notice, "yellow")
    if uses_kernel(fastest.proto):
        terminal.note("The fastest variant has that speed only with the kernel library registered.")
    is_off_gpu = any(item.variant == report.fastest and item.layers_off_gpu for item in report.candidates)
    if is_off_gpu and recorded(loaded.proto).target.has(Feature.CUDA) and not report.gpu:
        terminal.warn("the fastest variant on this CPU has layers that CUDA would drop. For a GPU, use --provider cuda")
    return 0 if report.ok else 1


def _described(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name}={shape}" for name, shape in shapes.items())


def _show(terminal: Terminal, report: BenchReport) -> None:
    terminal.say(f"Ran on {report.gpu or 'the CPU'} with {report.engine}. Inputs: {_described(report.shapes)}", "dim")
    if report.why_cpu:
        terminal.say(f"CUDA was not used: {report.why_cpu}.", "dim")
    options = describe(report.options) or "onnxruntime's defaults"
    terminal.say(f"Timed with {', and '.join(filter(None, [options, describe(report.entries)]))}.", "dim")
    if report.other_shapes:
        terminal.say(
            f"'alternating' is the mean of a run at that size and one at {_described(report.other_shapes)}.", "dim"
        )
    baseline = next(result.timing_ms.median for result in report.candidates if result.timing_ms)
    columns = ["variant", "median", "middle half", "ratio", "alternating", "nodes", "layers off GPU", "outputs", "note"]
    distinct = [result for result in report.candidates if result.options or not result.same_as]
    terminal.table(columns, (_cells(result, baseline, report.candidates) for result in distinct))


def _show_outcome(terminal: Terminal, report: BenchReport, output: str | None) -> None:
    overlap = f"the ranges of these overlap: {'; '.join(report.tied)}. More --runs may separate them"
    if report.provider == "cpu":
        terminal.say(f"Fastest: {report.fastest}." + (f" Wrote {output}" if output else ""))
        if report.tied:
            terminal.say(f"Its lead is not clear, as {overlap}.")
        return
    terminal.say(f"Winner: {report.winner.label}." if report.winner else f"There is no winner, as {overlap}.")
    if output:
        terminal.say(f"Wrote {output}, which is the variant '{report.fastest}'.")
    if report.snippet:
        for line in ("", *report.snippet.splitlines()):
            terminal.say(line)


def _times(item: Result, baseline: float) -> list[str]:
    timing = item.timing_ms
    if timing is None:
        return ["-"] * 4
    return [
        f"{timing.median:.3f} ms",
        f"{timing.low:.3f} to {timing.high:.3f}",
        f"{timing.median / baseline:.2f}x",
        f"{item.alternating_ms.median:.3f} ms" if item.alternating_ms else "-",
    ]


def _cells(variant: Result, baseline: float, others: Sequence[Result]) -> list[str]:
    twins = [item.variant for item in others if item.same_as == variant.variant and not variant.options]
    notes = [
        variant.skipped,
        twins and f"this is also the file of {', '.join(twins)}",
        variant.layers_fallen_back and f"{variant.layers_fallen_back} layer(s) got crop",
    ]
    return [
        variant.label,
        *_times(variant, baseline),
        str(variant.nodes),
        str(variant.layers_off_gpu),
        _VERDICTS[variant.agrees],
        "; ".join(str(note) for note in notes if note),
    ]
