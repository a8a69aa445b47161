"""The result for each of the user's files, in the measures of the field."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tf2onnx_ctpad.common.constants import MEASURES
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.validate.check.gate import Gate, measure_of
from tf2onnx_ctpad.validate.comparison import Difference, mismatch
from tf2onnx_ctpad.validate.error_map import ErrorMap
from tf2onnx_ctpad.validate.metrics import CLASS_MEASURES, MOST_DECIBELS, Sums, sums_of
from tf2onnx_ctpad.validate.overlay import Overlay
from tf2onnx_ctpad.validate.readings import Extent, Reading

_TITLES = {"dice": "Dice", "iou": "IoU", "agreement": "agreement", "psnr": "PSNR", "snr": "SNR"}
_MOST_CLASSES = 6
_DRIFTED = "its values are far off even where its classes agree, as after a lost or doubled activation"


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
    reading: str | None = None  # How the classes were read. Of several ways, it is the worst.
    picture: Overlay | ErrorMap | None = field(default=None, repr=False, compare=False)


def rank(gate: Gate, result: FileResult) -> tuple[float, ...]:
    """Return a key that sorts the worst first."""
    values = [result.measures.get(name, math.inf) for name in (*map(measure_of, gate.minimum), *MEASURES)]
    return (result.passed, bool(result.measures), *values, -(result.max_error or 0))


@dataclass
class FileSums:
    """One output over the pieces of one file. The verdict waits for all files, which show the readings that fit."""

    gate: Gate
    file: str
    output: str
    differences: list[Difference] = field(default_factory=list)
    sums: Sums = field(default_factory=Sums)
    ratios: dict[str, None] = field(default_factory=dict)
    unmeasured: set[int] = field(default_factory=set)  # These trials keep the verdict of their tolerance.

    def count(self, difference: Difference, actual: Array, expected: Array) -> None:
        self.differences.append(difference)
        gate, name = self.gate, self.output
        if name not in gate.outputs or difference.is_random or mismatch(actual, expected) or not expected.size:
            self.unmeasured.add(difference.trial)
            return
        self.ratios |= dict.fromkeys(gate.ratios(name, expected.shape))
        self.sums.add(sums_of(actual, expected, gate.outputs[name].ending, gate.readings(name, expected.shape)))

    def add(self, other: FileSums) -> None:
        self.differences += other.differences
        self.sums.add(other.sums)
        self.ratios |= other.ratios
        self.unmeasured |= other.unmeasured

    def worst_reading(self, extent: Extent) -> Reading | None:
        fitting = self.sums.fitting(extent)
        order = [name for name in (*map(measure_of, self.gate.minimum), "dice") if name in CLASS_MEASURES]
        return min(fitting, key=lambda reading: fitting[reading].measures()[order[0]], default=None)

    def judged(self, total: Sums) -> tuple[FileResult, list[Difference]]:
        """Return the file's result with its differences, which a minimum may overrule. `total` is of all files."""
        gate, fitting, worst = self.gate, self.sums.fitting(total.extent), self.worst_reading(total.extent)
        by_reading = [counts.measures() for counts in fitting.values()]
        measures = {name: min(own[name] for own in by_reading) for name in CLASS_MEASURES if by_reading}
        measures |= {name: self.sums.decibels(name, gate.outputs[self.output].peak) for name in self.ratios}
        held_to = tuple(key for key in gate.keys_of(self.output) if measure_of(key) in measures)
        below = tuple(key for key in held_to if measures[measure_of(key)] < gate.minimum[key])
        own = self.differences
        sees_values = any(measure_of(key) not in CLASS_MEASURES for key in held_to)
        if fitting and gate.outputs[self.output].has_scale and not sees_values and total.has_drifted():
            own = [item if item.passed or item.problem else replace(item, problem=_DRIFTED) for item in own]
        if below or (held_to and self.output in gate.measured):
            own = [
                item if item.trial in self.unmeasured else replace(item, passed=not below and not item.problem)
                for item in own
            ]
        result = FileResult(
            self.file,
            self.output,
            all(item.passed for item in own),
            measures,
            fitting[worst].classes() if worst else {},
            max((item.max_error for item in own if item.max_error is not None), default=None),
            tuple(item.trial for item in own),
            held_to,
            below,
            worst.describe() if worst else None,
        )
        return result, own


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
