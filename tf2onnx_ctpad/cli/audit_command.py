"""`tf2onnx-ctpad audit`."""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import replace

from rich.filesize import decimal

from tf2onnx_ctpad.cli.gains import fold_sentence
from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.common.options import RefusedOption, describe
from tf2onnx_ctpad.conv_transpose.outcome import layer_text, pads_text
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.producers import fix_command
from tf2onnx_ctpad.ir.storage import load
from tf2onnx_ctpad.placement.auditing import AuditReport, Finding, LayerAudit, audit
from tf2onnx_ctpad.placement.copies import HostCopy, Placement
from tf2onnx_ctpad.targets import CPU, CUDA, TENSORRT

_MOST_NAMES = 8


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    if args.max_copies is not None and (args.quick or args.max_copies < 0):
        raise CtpadError("--max-copies takes a count of 0 or more, and cannot go with --quick, which counts none")
    paths = [args.model, *args.more_models]
    reports = []
    problems = []
    code = 0
    for path in paths:
        terminal.step(f"Auditing {path}")
        try:
            report = audit(path, placement=not args.quick, target=args.target, options=dict(args.option or ()))
        except RefusedOption:
            raise
        except CtpadError as error:  # The other files are still audited.
            problems.append(str(error) if len(paths) == 1 else f"{path}: {error}")
            continue
        report = _gated(report, args.max_copies)
        reports.append(report)
        if not args.json:
            _show(terminal, report, is_one_of_several=len(paths) > 1)
        code = max(code, int(not report.ok))
        if args.max_copies is not None and report.placement is None:
            problems.append(f"--max-copies cannot be tested on {path}: {report.placement_problem}")
    if len(paths) > 1:
        terminal.json("[" + ",\n".join(report.to_json() for report in reports) + "]")
    elif reports:
        terminal.json(reports[0].to_json())
    if problems:
        raise CtpadError("; ".join(problems))
    return code


def _gated(report: AuditReport, limit: int | None) -> AuditReport:
    if limit is None or report.placement is None or report.placement.copies <= limit:
        return report
    message = f"the model has {report.placement.copies} copies, over --max-copies {limit}"
    finding = Finding("too-many-copies", "error", None, message, "see the cause of each, above")
    return replace(report, findings=(*report.findings, finding))


def _show(terminal: Terminal, report: AuditReport, is_one_of_several: bool) -> None:
    if is_one_of_several:
        terminal.say(f"{report.model}:", "bold")
    is_for_tensorrt = report.target == TENSORRT.name
    if report.target != CUDA.name:
        terminal.say(f"Target: {report.target}", "dim")
    if report.options:
        terminal.say(f"Options: {describe(report.options)}", "dim")
    is_for_the_cpu = report.target == CPU.name
    if is_for_the_cpu:
        terminal.say(f"The model has {len(report.layers)} transposed convolution(s).")
    elif report.layers:
        verdict = "TensorRT takes it" if is_for_tensorrt else "safe on CUDA"
        terminal.table(["layer", "pads", verdict, "host/GPU copies each run"], map(_layer_cells, report.layers))
    else:
        terminal.say("The model has no transposed convolution.")
    terminal.say()
    if report.placement:
        _show_placement(terminal, report.placement)
    elif is_for_tensorrt:
        terminal.say("The layers, the state and the known limits of TensorRT were judged by rule. No engine was built.")
    elif not is_for_the_cpu:
        more = report.placement_problem or "leave out --quick"
        terminal.say(f"Only the transposed convolutions were judged, by rule. To cover every node: {more}.")
    _show_findings(terminal, report.findings)
    is_whole = report.placement or is_for_tensorrt or is_for_the_cpu
    model = load(report.model or "")
    if gain := fold_sentence(model, f"{fix_command(model)} --fold"):
        terminal.say(gain)
    elif not report.findings and (report.layers or is_whole):
        terminal.say("Nothing to fix." if is_whole else "Nothing to fix in those layers.")
    if is_one_of_several:
        terminal.say()


def _size(count: int | None) -> str:
    return "unknown" if count is None else decimal(count)


def _layer_cells(layer: LayerAudit) -> list[str]:
    copied = "-" if layer.transfer_bytes == 0 else _size(layer.transfer_bytes)
    return [layer_text(layer.name, layer.place), pads_text(layer.pads), "yes" if layer.on_gpu else "NO", copied]


def _copy_cells(item: HostCopy) -> list[str]:
    return [item.direction, _size(item.bytes), layer_text(item.cause.node, item.cause.place), item.cause.op]


def _show_placement(terminal: Terminal, placement: Placement) -> None:
    terminal.say(f"Asked {placement.origin}.", "dim")
    terminal.say(f"Copies between host and GPU: {placement.copies or 'none'}.")
    if placement.transfers:
        terminal.table(["copy", "size", "caused by", "op"], map(_copy_cells, placement.transfers))
    if placement.shape_nodes:
        terminal.say(f"{placement.shape_nodes} node(s) of shape arithmetic run on the host, and cause no copy.")
    obstacles = list(placement.cuda_graph_obstacles)
    if len(obstacles) > _MOST_NAMES:
        obstacles[_MOST_NAMES:] = [f"and {len(obstacles) - _MOST_NAMES} more"]
    terminal.say(
        f"A CUDA graph cannot be used: {'; '.join(obstacles)}." if obstacles else "A CUDA graph can be captured."
    )


def _show_findings(terminal: Terminal, findings: tuple[Finding, ...]) -> None:
    grouped = defaultdict(list)
    for finding in findings:
        grouped[finding.severity, finding.message, finding.remedy].append(finding.layer)
    for (severity, message, remedy), layers in grouped.items():
        names = list(filter(None, layers))
        if severity != "error" and len(names) > _MOST_NAMES:
            names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES} more"]
        terminal.say()
        line = ": ".join(filter(None, (severity, ", ".join(names), message)))
        terminal.say(line, "red" if severity == "error" else "yellow")
        terminal.say(f"  to fix it: {remedy}")
