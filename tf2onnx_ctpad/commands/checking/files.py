"""The result for each of the user's files, in the measures of the field."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tf2onnx_ctpad.commands.checking.minimums import Measuring, measure_of
from tf2onnx_ctpad.common.constants import MEASURES
from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad.measuring.comparison import Difference, mismatch
from tf2onnx_ctpad.measuring.error_map import ErrorMap
from tf2onnx_ctpad.measuring.measures import CLASS_MEASURES, MOST_DECIBELS, decided, measure
from tf2onnx_ctpad.measuring.overlay import Overlay, overlay
from tf2onnx_ctpad.measuring.trials import Trial

_TITLES = {"dice": "Dice", "iou": "IoU", "agreement": "agreement", "psnr": "PSNR", "snr": "SNR"}
_MOST_CLASSES = 6


@dataclass(frozen=True)
class FileResult:
    """How one output compares on one file."""

    file: str
    output: str
    passed: bool
    measures: dict[str, float]  # It is empty if the shapes differ, or the output is random.
    classes: dict[int, dict[str, float]]  # Dice and IoU for each class that either side has.
    max_error: float | None
    trials: tuple[int, ...]
    held_to: tuple[str, ...] = ()  # The keys of the minimum that it must reach.
    below: tuple[str, ...] = ()  # Those of them that miss their minimum.
    picture: Overlay | ErrorMap | None = field(default=None, repr=False, compare=False)


def rank(measuring: Measuring, result: FileResult) -> tuple[float, ...]:
    """Return a key that sorts the worst first."""
    values = [result.measures.get(name, math.inf) for name in (*map(measure_of, measuring.minimum), *MEASURES)]
    return (result.passed, bool(result.measures), *values, -(result.max_error or 0))


def judge_files(
    measuring: Measuring,
    trials: Sequence[Trial],
    results: Sequence[Mapping[str, Array]],
    differences: Sequence[Difference],
    start: int,
) -> Iterator[tuple[FileResult, list[Difference]]]:
    """Yield each file's result with its differences, which a minimum may have overruled. Trials count from `start`."""
    groups: dict[tuple[str, str], list[Difference]] = {}
    for item in differences:
        groups.setdefault((trials[item.trial].file or f"trial {start + item.trial + 1}", item.output), []).append(item)
    for (file, output), own in groups.items():
        pairs = [(np.asarray(results[item.trial][output]), trials[item.trial].expected[output]) for item in own]
        meaning = measuring.meanings.get(output)
        if any(mismatch(*pair) or not pair[0].size for pair in pairs) or any(item.is_random for item in own):
            meaning = None
        measures, classes = measure(meaning, pairs) if meaning else ({}, {})
        held_to = tuple(key for key, outputs in measuring.held.items() if output in outputs and measures)
        below = tuple(key for key in held_to if measures[measure_of(key)] < measuring.minimum[key])
        if below or (held_to and output in measuring.measured):
            own = [replace(item, passed=not below and not item.problem) for item in own]
        worst = max(range(len(own)), key=lambda index: own[index].max_error or 0)
        feed = trials[own[worst].trial].feed
        masks = overlay(*decided(meaning, *pairs[worst]), feed) if meaning and meaning.classes else None
        passed = all(item.passed for item in own)
        numbers = tuple(start + item.trial for item in own)
        result = FileResult(file, output, passed, measures, classes, own[worst].max_error, numbers, held_to, below)
        yield replace(result, picture=masks or own[worst].picture), own


def measure_text(name: str, value: float) -> str:
    if name in CLASS_MEASURES:
        return f"{math.floor(value * 1e4 + 1e-9) / 1e4:.4f}"  # Rounding up would show a miss as a pass, or as 1.
    return "equal" if value >= MOST_DECIBELS else f"{value:.1f} dB"


def file_table(results: Sequence[FileResult]) -> tuple[list[str], list[list[str]]]:
    """Return the columns and the rows of a table of `results`."""
    names = [name for name in MEASURES if any(name in result.measures for result in results)]
    has_classes = any(result.classes for result in results)
    columns = ["file", "output", *map(_TITLES.__getitem__, names), *["Dice / IoU by class"] * has_classes, "result"]
    rows = [
        [
            result.file,
            result.output,
            *(measure_text(name, result.measures[name]) if name in result.measures else "-" for name in names),
            *[_classes_text(result.classes)] * has_classes,
            "passes" if result.passed else "DIFFERS",
        ]
        for result in results
    ]
    return columns, rows


def _classes_text(classes: Mapping[int, Mapping[str, float]]) -> str:
    worst = sorted(sorted(classes, key=lambda label: classes[label]["dice"])[:_MOST_CLASSES])
    parts = [f"{label}: {classes[label]['dice']:.3f} / {classes[label]['iou']:.3f}" for label in worst]
    return ", ".join([*parts, *["..."] * (len(classes) > _MOST_CLASSES)]) or "-"
