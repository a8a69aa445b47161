"""`tf2onnx-ctpad audit`."""

from __future__ import annotations

import argparse
from collections import defaultdict

from rich.filesize import decimal

from tf2onnx_ctpad.cli.terminal import Terminal
from tf2onnx_ctpad.conv_transpose.outcome_text import layer_text, pads_text
from tf2onnx_ctpad.placement.auditing import AuditReport, LayerAudit, audit


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    report = audit(args.model)
    if not terminal.json(report.to_json()):
        _show(terminal, report)
    return 0 if report.ok else 1


def _cells(layer: LayerAudit) -> list[str]:
    copied = "unknown" if layer.transfer_bytes is None else "-"
    if layer.transfer_bytes:
        copied = decimal(layer.transfer_bytes)
    return [layer_text(layer.name, layer.place), pads_text(layer.pads), "yes" if layer.on_gpu else "NO", copied]


def _show(terminal: Terminal, report: AuditReport) -> None:
    if report.layers:
        terminal.table(["layer", "pads", "safe on CUDA", "host/GPU copies each run"], map(_cells, report.layers))
    grouped = defaultdict(list)
    for finding in report.findings:
        grouped[finding.severity, finding.message, finding.remedy].append(finding.layer)
    for (severity, message, remedy), layers in grouped.items():
        terminal.say()
        subject = ", ".join(filter(None, layers))
        terminal.say(": ".join(filter(None, (severity, subject, message))), "red" if severity == "error" else "yellow")
        terminal.say(f"  to mend it: {remedy}")
    if not report.findings:
        terminal.say("Nothing to mend." if report.layers else "The model has no transposed convolution.")
