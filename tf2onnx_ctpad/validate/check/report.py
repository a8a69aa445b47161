"""What `check` found, and the wording that the terminal and the HTML page share."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from tf2onnx_ctpad.common.options import describe
from tf2onnx_ctpad.runtime.availability import CUDA
from tf2onnx_ctpad.runtime.runnable import PlacedNode
from tf2onnx_ctpad.targets import CPU
from tf2onnx_ctpad.validate.blame import OpError
from tf2onnx_ctpad.validate.check.files import FileResult, measure_text
from tf2onnx_ctpad.validate.check.gate import measure_of
from tf2onnx_ctpad.validate.comparison import Difference

FORMAT_VERSION = 2
_MOST_ADVISED = 0.1  # The largest atol to advise, as a share of an output's range.
_MOST_LISTED = 8
_GPU_COLUMNS = ("layers off GPU", "copies")
_COLUMNS = ("model", *_GPU_COLUMNS, "max error", "mean error", "worst element", "latency", "result")


def severity(difference: Difference) -> tuple[bool, bool, float]:
    return not difference.passed, bool(difference.problem), difference.max_error or 0


def shown_trial(output: str, ours: Sequence[Difference], others: Sequence[Difference]) -> int:
    """Return the trial to draw: the checked model's worst if it fails, and otherwise the worst of all rows."""
    ranked = [(*severity(item), -item.trial) for item in ours if item.output == output]
    ranked += [(False, *severity(item)[1:], -item.trial) for item in others if item.output == output]
    return -max(ranked)[-1]


@dataclass(frozen=True)
class ModelRow:
    """The result of comparing one model with the reference."""

    label: str
    error: str | None = None  # Why it could not be converted, loaded or run.
    layers: int | None = None
    layers_off_gpu: int | None = None  # Measured on CUDA, and counted by `audit`'s rules on the CPU.
    differences: tuple[Difference, ...] = ()
    latency_ms: float | None = None
    bits_repeat: bool | None = None
    placement: tuple[PlacedNode, ...] = ()  # Measured on CUDA, and empty on the CPU.
    copies: int | None = None  # Host/GPU copies: measured on CUDA, and otherwise asked of the CUDA provider.
    copies_problem: str | None = None  # Why the provider could not be asked.
    files: tuple[FileResult, ...] = ()  # The worst comes first.

    @property
    def passed(self) -> bool:
        return self.error is None and all(difference.passed for difference in self.differences)

    @property
    def worst(self) -> Difference | None:
        return max(self.differences, key=severity, default=None)

    @property
    def max_error(self) -> float | None:
        """The largest error, or None if a shape, a type or a NaN differs, since no figure then describes the error."""
        if any(difference.problem for difference in self.differences):
            return None
        return max((d.max_error for d in self.differences if d.max_error is not None), default=None)

    def cells(self) -> list[str]:
        worst = self.worst
        layers = "-" if self.layers is None else f"{self.layers_off_gpu} of {self.layers}"
        copies = "-" if self.copies is None else str(self.copies)
        if self.error or worst is None:
            return [self.label, layers, copies, "-", "-", "-", "-", "failed"]
        unit = " steps" if worst.unit == "steps" else ""
        errors = ["-" if value is None else f"{value:.3g}{unit}" for value in (worst.max_error, worst.mean_error)]
        where = f"{worst.output} {list(worst.worst_index)}" if worst.worst_index and worst.max_error != 0 else "-"
        latency = "-" if self.latency_ms is None else f"{self.latency_ms:.2f} ms"
        return [self.label, layers, copies, *errors, where, latency, "passes" if self.passed else "DIFFERS"]


@dataclass(frozen=True)
class CheckReport:
    reference: str
    engine: str
    provider: str
    gpu: str | None
    trials: tuple[dict[str, list[int]], ...]  # The input shapes of each trial.
    before: ModelRow | None
    after: ModelRow
    passes_without_optimiser: bool | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    first_divergent_op: str | None = None  # An op of any type, by its name in the reference.
    first_divergent_op_type: str | None = None
    error_growth: tuple[OpError, ...] = ()  # After a failure, the error at each op of the reference.
    why_cpu: str | None = None  # Why the provider "auto" chose the CPU.
    options: dict[str, str] = field(default_factory=dict)  # The serving options that the user gave.
    minimum: dict[str, float] = field(default_factory=dict)  # The measures that are the verdict on values.
    target: str = "cuda"  # What the checked model records.
    passed_over: tuple[str, ...] = ()  # The files among the data that are no data.
    with_classes: tuple[str, ...] = ()  # The outputs that are known to hold classes.

    @property
    def passed(self) -> bool:
        """Whether the checked model passes. The `before` row does not count."""
        return self.after.passed

    @property
    def rows(self) -> list[ModelRow]:
        return [row for row in (self.before, self.after) if row]

    @property
    def files(self) -> tuple[FileResult, ...]:
        """The checked model's result for each file and output, worst first."""
        return self.after.files

    @property
    def _is_for_the_cpu(self) -> bool:
        return self.target == CPU.name and not self.gpu

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Return the columns, and a row for each model."""
        shown = [index for index, name in enumerate(_COLUMNS) if not (self._is_for_the_cpu and name in _GPU_COLUMNS)]
        return [_COLUMNS[index] for index in shown], [[row.cells()[index] for index in shown] for row in self.rows]

    def worst_files(self, most: int | None) -> list[FileResult]:
        """Return the `most` worst for each output. Generated inputs are listed only if a minimum decides on them."""
        if not self.minimum and not any(difference.file for difference in self.after.differences):
            return []
        outputs = dict.fromkeys(result.output for result in self.files)
        return [item for name in outputs for item in [own for own in self.files if own.output == name][:most]]

    def setting(self, shows_inputs: bool = True) -> list[str]:
        shapes = [", ".join(f"{name}={shape}" for name, shape in trial.items()) for trial in self.trials]
        distinct = list(dict.fromkeys(shapes))
        if len(shapes) > min(len(distinct), _MOST_LISTED):
            shapes = [*distinct[:_MOST_LISTED], *["..."] * (len(distinct) > _MOST_LISTED), f"{len(shapes)} runs in all"]
        sizes = "; ".join(shapes)
        lines = [f"Ran on {self.gpu or 'the CPU'} with {self.engine}, against {self.reference}."]
        if shows_inputs:
            lines.append(f"Inputs: {sizes}")
        if self.options:
            lines.append(f"Options: {describe(self.options)}")
        if self.gpu or self._is_for_the_cpu:
            return lines
        if self.why_cpu:
            lines.append(f"CUDA was not used: {self.why_cpu}.")
        copies = "'copies' is its own placement of the nodes"
        if self.after.copies is None:
            copies = f"copies were not counted: {self.after.copies_problem}"
        return [*lines, f"No GPU ran: 'layers off GPU' follows the CUDA provider's rules, and {copies}."]

    def findings(self) -> list[str]:
        lines = [f"{row.label}: {row.error}" for row in self.rows if row.error]
        failed = [difference for difference in self.after.differences if not difference.passed]
        problems = [
            f"Output {d.output!r}, {d.file or f'trial {d.trial + 1}'}: {d.problem}." for d in failed if d.problem
        ]
        lines += problems[:_MOST_LISTED] + self._minimum_lines() + self._file_lines()
        below = {(result.output, trial) for result in self.files if result.below for trial in result.trials}
        failed = [difference for difference in failed if (difference.output, difference.trial) not in below]
        if failed and not problems:
            lines.append(_tolerance_line(failed, self.after.differences))
            lines += self._advice_on_measures(failed) if failed[0].file else []
        if self.first_divergent_op:
            lines.append(f"The first op to diverge is {self.first_divergent_op!r} ({self.first_divergent_op_type}).")
        elif self.error_growth and any(map(_is_gross, self.after.differences)):
            lines.append("No single op could be blamed.")
        elif self.error_growth:
            lines.append("No single op diverges: the error grows bit by bit, as rounding does.")
        lines += _allowance_lines(self.after.differences)
        if self.passes_without_optimiser is not None:
            lines.append(
                f"It {'passes' if self.passes_without_optimiser else 'also fails'} with onnxruntime's optimiser off."
            )
        for row in self.rows:
            if row.bits_repeat is not None:
                lines.append(f"{row.label}: repeated runs gave {'the same' if row.bits_repeat else 'DIFFERENT'} bits.")
            if row.placement:
                lines.append(_placement_line(row))
        return lines

    def _file_lines(self) -> list[str]:
        if not self.passed_over:
            return []
        count, names = len({result.file for result in self.files}), self.passed_over
        listed = ", ".join([*names[:_MOST_LISTED], *["..."] * (len(names) > _MOST_LISTED)])
        return [f"{count} file(s) were checked, and {len(names)} passed over, which are no data: {listed}."]

    def _advice_on_measures(self, failed: list[Difference]) -> list[str]:
        """Advise no measure that would hide the error, as an average does a local one, or Dice that of a distance."""
        output = failed[0].output
        own = [item for item in failed if item.output == output]
        results = [result for result in self.files if result.output == output and not result.passed]
        is_hidden = any(item.is_small_channel or _is_gross(item) for item in own)
        names: list[str] = [name for name in ("psnr", "snr") if name in results[0].measures and not is_hidden]
        if output in self.with_classes and "dice" in results[0].measures:
            names = ["dice"] * (not is_hidden or all(result.measures.get("dice", 1) < 1 for result in results)) + names
        prefix = f"{output}:" if self.minimum or any(result.output != output for result in self.files) else ""
        flags = [f"--min {shlex.quote(prefix + name)}=VALUE" for name in names]
        return [f"To judge it by a measure instead, add {' or '.join(flags)}."] if flags else []

    def _minimum_lines(self) -> list[str]:
        lines = []
        for name, least in self.minimum.items():
            measured = [result for result in self.files if name in result.held_to]
            if measured:
                measure = measure_of(name)
                worst = min(measured, key=lambda result: result.measures[measure])
                count = len({result.file for result in measured})
                missing = len({result.file for result in measured if name in result.below})
                verdict = f"{missing} of {count} fall below" if missing else f"All {count} reach"
                lowest = measure_text(measure, worst.measures[measure])
                lines.append(f"{verdict} {name}={least:g}. The lowest is {lowest}, on {worst.file}.")
        return lines

    def to_json(self) -> str:
        content = asdict(self)
        del content["with_classes"]
        for key, row in (("before", self.before), ("after", self.after)):
            content[key] = row and {**content[key], "passed": row.passed, "max_error": row.max_error}
            if row:
                for item in (*content[key]["differences"], *content[key]["files"]):
                    del item["picture"]
        header = {"format": "tf2onnx-ctpad check", "version": FORMAT_VERSION, "passed": self.passed}
        return json.dumps(header | content, indent=2)


def _is_gross(difference: Difference) -> bool:
    return not difference.passed and (difference.max_error or 0) > _MOST_ADVISED * (difference.value_range or 0)


def _tolerance_line(failed: list[Difference], everything: tuple[Difference, ...]) -> str:
    worst = max(failed, key=lambda difference: difference.passing_atol or 0)
    line = f"Output {worst.output!r} is outside atol {worst.atol:.3g} and rtol {worst.rtol:.3g}."
    needed = max(difference.passing_atol or 0 for difference in everything)
    if worst.unit == "steps" and not worst.atol:
        return f"{line} These are labels or counts, which must be exact."
    if worst.is_small_channel:
        line += f" That is the atol of the small channel at {list(worst.worst_index or ())}."
    # One --atol holds for every output and channel, so it must not swamp the one that failed.
    if needed >= _MOST_ADVISED * (worst.value_range or 0) or worst.is_small_channel:
        return f"{line} No tolerance is advised: one that wide would pass nearly anything there."
    return f"{line} It would pass with --atol {needed:.3g}."


def _allowance_lines(differences: tuple[Difference, ...]) -> list[str]:
    lines = []
    for name in dict.fromkeys(difference.output for difference in differences):
        own = [difference for difference in differences if difference.output == name]
        if trials := [str(difference.trial + 1) for difference in own if difference.is_random]:
            lines.append(
                f"Output {name!r} is random in trial {', '.join(trials)}, so the elements that vary were compared "
                "only by their mean and spread."
            )
        if ties := sum(difference.ties for difference in own):
            lines.append(f"Output {name!r}: {ties} element(s) flip at a tie, which rounding decides.")
    return lines


def _placement_line(row: ModelRow) -> str:
    copies = row.copies or 0
    on_cpu = [f"{node.name} ({node.op})" for node in row.placement if node.provider != CUDA]
    shown = [*on_cpu[:8], "..."] if len(on_cpu) > 8 else on_cpu
    listed = f": {', '.join(shown)}" if shown else ""
    counts = f"{copies} host/GPU copies; {len(on_cpu)} of {len(row.placement) - copies} nodes on the CPU"
    return f"{row.label}: {counts}{listed}."
