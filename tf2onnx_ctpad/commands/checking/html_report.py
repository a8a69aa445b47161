"""A check's report as one self-contained page."""

from __future__ import annotations

import base64
import struct
import zlib
from html import escape

import numpy as np

from tf2onnx_ctpad.commands.checking.report import COLUMNS, CheckReport, ModelRow
from tf2onnx_ctpad.errors import printable
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring.comparison import Difference

# The lower half of the scale is within the tolerance and the upper half beyond it, with a jump in colour between.
_STOPS = (0, 0.499, 0.501, 0.75, 1)
_COLOURS = ((14, 22, 48), (52, 110, 180), (255, 236, 130), (245, 130, 40), (200, 20, 40))
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:1180px;margin:2em auto;padding:0 1em;color:#1c2330;background:#fff}
table{border-collapse:collapse;width:100%}th,td{padding:.4em .7em;text-align:left;border-bottom:1px solid #d5d9e0}
td,p,li,figcaption{overflow-wrap:anywhere}.pass{color:#12703a}.fail{color:#b3152b}.quiet{color:#5a6474}
.warning{background:#fff4d1;padding:.5em .8em}.maps{display:flex;flex-wrap:wrap;gap:1.5em}
figure{margin:0;flex:1 1 200px;max-width:470px}
img,svg{display:block;width:100%;box-sizing:border-box;padding:6px;border:1px solid #d5d9e0;image-rendering:pixelated}
img{max-height:470px;object-fit:contain}.scale{height:12px;margin-top:1em}
.ticks{display:flex;justify-content:space-between;margin-bottom:2em}
"""


def _text(value: str) -> str:
    return escape(printable(value))


def render(report: CheckReport) -> str:
    verdict, style = ("passes", "pass") if report.passed else ("differs from its reference", "fail")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>tf2onnx-ctpad check</title><style>{_STYLE}</style>",
        f'<h1>{_text(report.after.label)} <span class="{style}">{verdict}</span></h1>',
        f'<p class="quiet">{"<br>".join(map(_text, [*report.setting(), *report.notes]))}</p>',
        *(f'<p class="warning">Warning: {_text(warning)}</p>' for warning in report.warnings),
        f"<table><tr>{''.join(f'<th>{name}</th>' for name in COLUMNS)}</tr>",
        f"{''.join(map(_table_row, report.rows))}</table>",
        f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in report.findings())}</ul>",
        *(_maps(report, output) for output in dict.fromkeys(d.output for row in report.rows for d in row.differences)),
        _growth(report),
        "</html>",
    ]
    return "\n".join(parts)


def _table_row(row: ModelRow) -> str:
    *cells, result = map(_text, row.cells())
    style = "pass" if row.passed else "fail"
    return f'<tr>{"".join(f"<td>{cell}</td>" for cell in cells)}<td class="{style}"><b>{result}</b></td></tr>'


def _maps(report: CheckReport, output: str) -> str:
    """Draw each row's error map on one scale, at the checked model's worst trial if it fails, else the worst of all."""
    drawn = [(row, d) for row in report.rows for d in row.differences if d.output == output]
    _, worst = max(
        drawn,
        key=lambda item: (
            item[0] is report.after and not item[1].passed,
            bool(item[1].problem),
            item[1].max_error or 0,
        ),
    )
    drawn = [(row, d) for row, d in drawn if d.trial == worst.trial]
    limit = max(d.atol or 0 for _, d in drawn) or (0.5 if worst.unit == "steps" else 1e-12)
    peak = max(limit * 10, *(d.max_error or 0 for _, d in drawn))
    gradient = ",".join(f"rgb{colour} {stop:.1%}" for stop, colour in zip(_STOPS, _COLOURS, strict=True))
    return (
        f"<h2>{_text(output)} <small class=quiet>trial {worst.trial + 1}</small></h2>"
        f'<div class="maps">{"".join(_figure(row, d, limit, peak) for row, d in drawn)}'
        f"{''.join(_outputs(row, d) for row, d in drawn if row is report.after)}</div>"
        f'<div class="scale" style="background:linear-gradient(90deg,{gradient})"></div>'
        f'<div class="ticks quiet"><span>0</span><span>atol {limit:.2g}</span><span>{peak:.2g}</span></div>'
    )


def _figure(row: ModelRow, difference: Difference, limit: float, peak: float) -> str:
    if difference.picture is None:
        reason = difference.problem or "it is random, or has no numbers"
        return f"<figure><b>{_text(row.label)}</b><p>No map: {_text(reason)}</p></figure>"
    values = difference.picture.values
    beyond = 0.51 + 0.49 * np.log(np.maximum(values, limit) / limit) / np.log(peak / limit)
    levels = np.where(values <= limit, 0.49 * values / limit, beyond)
    drawing = _line(levels) if levels.ndim == 1 else _image(_coloured(levels), "error map")
    largest = difference.problem or f"max {difference.max_error:.3g}"
    caption = f"{largest}; {difference.picture.caption}"
    return _captioned(f"Error of {row.label}", drawing, caption)


def _captioned(title: str, drawing: str, caption: str) -> str:
    return f"<figure><b>{_text(title)}</b>{drawing}<figcaption class=quiet>{_text(caption)}</figcaption></figure>"


def _line(levels: Array) -> str:
    edges = np.linspace(0, 400, len(levels) + 1)
    points = " ".join(f"{x:.1f},{155 - 150 * level:.1f}" for i, level in enumerate(levels) for x in edges[i : i + 2])
    colour = "#b3152b" if levels.max() > 0.5 else "#346eb4"
    return (
        '<svg viewBox="0 0 400 160" role="img" aria-label="error along the output">'
        '<path d="M0 80H400" stroke="#8892a2" stroke-dasharray="4"/><text x="185" y="76" font-size="10">atol</text>'
        f'<polyline fill="none" stroke="{colour}" stroke-width="1.5" points="{points}"/></svg>'
    )


def _outputs(row: ModelRow, difference: Difference) -> str:
    if difference.picture is None:
        return ""
    low, high = float(difference.picture.expected.min()), float(difference.picture.expected.max())
    figures = []
    for label, values in (("The reference", difference.picture.expected), (row.label, difference.picture.actual)):
        levels = np.clip((values - low) / (high - low or 1), 0, 1)
        drawing = _curve(levels[:, 0]) if levels.ndim == 2 else _image(levels * np.full(3, 255), "output")
        figures.append(_captioned(label, drawing, f"shown from {low:.3g} to {high:.3g}"))
    return "".join(figures)


def _curve(levels: Array) -> str:
    points = " ".join(
        f"{x:.1f},{155 - 150 * y:.1f}" for x, y in zip(np.linspace(0, 400, len(levels)), levels, strict=True)
    )
    line = f'<polyline fill="none" stroke="#1c2330" points="{points}"/>'
    return f'<svg viewBox="0 0 400 160" role="img" aria-label="output">{line}</svg>'


def _growth(report: CheckReport) -> str:
    """Draw a bar for each op's error, on a logarithmic scale."""
    if not report.error_growth:
        return ""
    rows = []
    for op in report.error_growth:
        width = 100 * float(np.clip(np.log10(max(op.error, 1e-8)) / 8 + 1, 0.005, 1))
        is_culprit = op.name == report.first_divergent_op
        bar = f'<div style="height:10px;width:{width:.1f}%;background:{"#b3152b" if is_culprit else "#346eb4"}"></div>'
        error = "no partner" if op.error >= 1e9 else f"{op.error:.1e}"
        cells = f'<td>{_text(op.name)}</td><td>{_text(op.op_type)}</td><td>{error}</td><td style="width:40%">{bar}</td>'
        rows.append(f'<tr class="{"fail" if is_culprit else ""}">{cells}</tr>')
    return (
        "<h2>How the error grows along the graph</h2><p class=quiet>Each op's largest error, as a share of its largest "
        "value. The bars run from 1e-8 to 1. Ops that the model has fused away are left out.</p>"
        f"<table><tr><th>op</th><th>type</th><th>error</th><th></th></tr>{''.join(rows)}</table>"
    )


def _coloured(levels: Array) -> Array:
    return np.stack([np.interp(levels, _STOPS, channel) for channel in zip(*_COLOURS, strict=True)], -1)


def _image(colours: Array, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{_png(colours)}">'


def _png(colours: Array) -> str:
    """Encode a PNG in base64. An imaging library would be a heavy dependency for these few lines."""
    rows = np.pad(colours.astype(np.uint8).reshape(len(colours), -1), ((0, 0), (1, 0)))  # Filter byte 0.
    header = struct.pack(">2I5B", colours.shape[1], colours.shape[0], 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
