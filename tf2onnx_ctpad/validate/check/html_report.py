"""A check's report as one self-contained page."""

from __future__ import annotations

import base64
import struct
import zlib
from collections.abc import Sequence
from html import escape

import numpy as np

from tf2onnx_ctpad.errors import printable
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.validate.check.files import file_table
from tf2onnx_ctpad.validate.check.report import CheckReport, ModelRow, shown_trial
from tf2onnx_ctpad.validate.comparison import Difference
from tf2onnx_ctpad.validate.error_map import ErrorMap
from tf2onnx_ctpad.validate.overlay import Overlay

# The lower half of the scale is within the tolerance and the upper half beyond it, with a jump in colour between.
_STOPS = (0, 0.499, 0.501, 0.75, 1)
_COLOURS = ((14, 22, 48), (52, 110, 180), (255, 236, 130), (245, 130, 40), (200, 20, 40))
# People who see few colours can still tell these apart.
_CLASS_COLOURS = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (204, 121, 167)]
)
_DIFFERING = (255, 30, 60)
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
    outputs = dict.fromkeys(difference.output for row in report.rows for difference in row.differences)
    maps = [_maps(report, output) for output in outputs]
    has_several_files = len({result.file for result in report.files}) > 1
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>tf2onnx-ctpad check</title><style>{_STYLE}</style>",
        f'<h1>{_text(report.after.label)} <span class="{style}">{verdict}</span></h1>',
        f'<p class="quiet">{"<br>".join(map(_text, [*report.setting(), *report.notes]))}</p>',
        *(f'<p class="warning">Warning: {_text(warning)}</p>' for warning in report.warnings),
        _table(*report.table()),
        f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in report.findings())}</ul>",
        *([_files(report), *maps] if has_several_files else [*maps, _files(report)]),
        _growth(report),
        "</html>",
    ]
    return "\n".join(parts)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The last cell of each row is its verdict."""
    lines = [f"<table><tr>{''.join(f'<th>{name}</th>' for name in columns)}</tr>"]
    for *cells, result in rows:
        verdict = f'<td class="{"pass" if result == "passes" else "fail"}"><b>{result}</b></td>'
        lines.append(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in cells)}{verdict}</tr>")
    return "".join(lines) + "</table>"


def _files(report: CheckReport) -> str:
    """Draw the worst files, and then list them all."""
    results = report.worst_files(None)
    if not results:
        return ""
    parts = ["<h2>The worst files</h2>"]
    for result in results:
        if picture := result.picture:
            figures = _masks(report.after, picture) if isinstance(picture, Overlay) else _outputs(report.after, picture)
            parts.append(f"<h3>{_text(result.file)}</h3>{_table(*file_table([result]))}<br>")
            parts.append(f'<div class="maps">{figures}</div>')
    table = _table(*file_table(results))
    return f"{''.join(parts)}<details><summary>All {len(results)} results, worst first</summary>{table}</details>"


def _masks(row: ModelRow, overlay: Overlay) -> str:
    image = overlay.image * np.full(3, 255)

    def laid_over(labels: Array) -> str:
        colours = _CLASS_COLOURS[(labels - 1) % len(_CLASS_COLOURS)]
        return _image(np.where(labels[..., None] != 0, (image + colours) / 2, image), "mask over the image")

    differing = _image(np.where(overlay.differs[..., None], _DIFFERING, image * 0.7), "pixels that differ")
    return (
        _captioned("The reference", laid_over(overlay.expected), "each class but 0 has a colour")
        + _captioned(row.label, laid_over(overlay.actual), "")
        + _captioned("Where they differ", differing, overlay.caption)
    )


def _maps(report: CheckReport, output: str) -> str:
    """Draw each row's error map of one trial, on one scale."""
    pictured = [d.trial for row in report.rows for d in row.differences if d.output == output and d.picture]
    others = report.before.differences if report.before else ()
    trial = pictured[-1] if pictured else shown_trial(output, report.after.differences, others)
    drawn = [(row, d) for row in report.rows for d in row.differences if (d.output, d.trial) == (output, trial)]
    _, worst = drawn[-1]
    limit = max(d.atol or 0 for _, d in drawn) or (0.5 if worst.unit == "steps" else 1e-12)
    peak = max(limit * 10, *(d.max_error or 0 for _, d in drawn))
    gradient = ",".join(f"rgb{colour} {stop:.1%}" for stop, colour in zip(_STOPS, _COLOURS, strict=True))
    return (
        f"<h2>{_text(output)} <small class=quiet>{_text(worst.file or f'trial {trial + 1}')}</small></h2>"
        f'<div class="maps">{"".join(_figure(row, d, limit, peak) for row, d in drawn)}'
        f"{''.join(_outputs(row, d.picture) for row, d in drawn if row is report.after and d.picture)}</div>"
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


def _outputs(row: ModelRow, picture: ErrorMap) -> str:
    low, high = float(picture.expected.min()), float(picture.expected.max())
    figures = []
    for label, values in (("The reference", picture.expected), (row.label, picture.actual)):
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
