"""A check's report as one self-contained page."""

from __future__ import annotations

import base64
import struct
import zlib
from html import escape

import numpy as np

from tf2onnx_ctpad.checking.comparison import Difference
from tf2onnx_ctpad.checking.report import COLUMNS, CheckReport, ModelRow
from tf2onnx_ctpad.errors import printable
from tf2onnx_ctpad.graph.nodes import Array

# The lower half of the scale is within the tolerance and the upper half beyond it, with a jump in colour between.
_STOPS = (0, 0.499, 0.501, 0.75, 1)
_COLOURS = ((14, 22, 48), (52, 110, 180), (255, 236, 130), (245, 130, 40), (200, 20, 40))
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#1c2330;background:#fff}
table{border-collapse:collapse;width:100%}th,td{padding:.4em .7em;text-align:left;border-bottom:1px solid #d5d9e0}
td,p,li,figcaption{overflow-wrap:anywhere}.pass{color:#12703a}.fail{color:#b3152b}.quiet{color:#5a6474}
.warning{background:#fff4d1;padding:.5em .8em}.maps{display:flex;flex-wrap:wrap;gap:1.5em}
figure{margin:0;flex:1 1 320px;max-width:470px}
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
        "</html>",
    ]
    return "\n".join(parts)


def _table_row(row: ModelRow) -> str:
    *cells, result = map(_text, row.cells())
    style = "pass" if row.passed else "fail"
    return f'<tr>{"".join(f"<td>{cell}</td>" for cell in cells)}<td class="{style}"><b>{result}</b></td></tr>'


def _maps(report: CheckReport, output: str) -> str:
    """All rows on one scale, at one trial: the checked model's worst if it fails, else the worst of all."""
    drawn = [(row, d) for row in report.rows for d in row.differences if d.output == output]
    _, worst = max(drawn, key=lambda item: (item[0] is report.after and not item[1].passed, item[1].max_error or 0))
    drawn = [(row, d) for row, d in drawn if d.trial == worst.trial]
    limit = max(d.atol or 0 for _, d in drawn) or (0.5 if worst.unit == "steps" else 1e-12)
    peak = max(limit * 10, *(d.max_error or 0 for _, d in drawn))
    gradient = ",".join(f"rgb{colour} {stop:.1%}" for stop, colour in zip(_STOPS, _COLOURS, strict=True))
    return (
        f"<h2>Error in {_text(output)} <small class=quiet>trial {worst.trial + 1}</small></h2>"
        f'<div class="maps">{"".join(_figure(row, d, limit, peak) for row, d in drawn)}</div>'
        f'<div class="scale" style="background:linear-gradient(90deg,{gradient})"></div>'
        f'<div class="ticks quiet"><span>0</span><span>atol {limit:.2g}</span><span>{peak:.2g}</span></div>'
    )


def _figure(row: ModelRow, difference: Difference, limit: float, peak: float) -> str:
    if difference.picture is None:
        return f"<figure><b>{_text(row.label)}</b><p>No map: {_text(difference.problem or 'no values')}</p></figure>"
    values = difference.picture.values
    beyond = 0.51 + 0.49 * np.log(np.maximum(values, limit) / limit) / np.log(peak / limit)
    levels = np.where(values <= limit, 0.49 * values / limit, beyond)
    drawing = _line(levels) if levels.ndim == 1 else f'<img alt="error map" src="data:image/png;base64,{_png(levels)}">'
    caption = f"max {difference.max_error:.3g}; {difference.picture.caption}"
    return f"<figure><b>{_text(row.label)}</b>{drawing}<figcaption class=quiet>{_text(caption)}</figcaption></figure>"


def _line(levels: Array) -> str:
    edges = np.linspace(0, 400, len(levels) + 1)
    points = " ".join(f"{x:.1f},{155 - 150 * level:.1f}" for i, level in enumerate(levels) for x in edges[i : i + 2])
    colour = "#b3152b" if levels.max() > 0.5 else "#346eb4"
    return (
        '<svg viewBox="0 0 400 160" role="img" aria-label="error along the output">'
        '<path d="M0 80H400" stroke="#8892a2" stroke-dasharray="4"/><text x="185" y="76" font-size="10">atol</text>'
        f'<polyline fill="none" stroke="{colour}" stroke-width="1.5" points="{points}"/></svg>'
    )


def _png(levels: Array) -> str:
    """Written out here because an imaging library would be a heavy dependency for these few lines."""
    channels = [np.interp(levels, _STOPS, channel) for channel in zip(*_COLOURS, strict=True)]
    rows = np.pad(np.stack(channels, -1).astype(np.uint8).reshape(len(levels), -1), ((0, 0), (1, 0)))  # filter byte 0
    header = struct.pack(">2I5B", levels.shape[1], levels.shape[0], 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
