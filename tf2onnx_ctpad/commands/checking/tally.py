"""One model's row of the report, gathered file by file so that memory does not grow with their number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tf2onnx_ctpad.commands.checking.files import FileResult, judge_files, rank
from tf2onnx_ctpad.commands.checking.minimums import Measuring
from tf2onnx_ctpad.commands.checking.report import ModelRow, severity, shown_trial
from tf2onnx_ctpad.common.constants import KERNEL_OP
from tf2onnx_ctpad.common.options import RefusedOption
from tf2onnx_ctpad.errors import CtpadError, warn
from tf2onnx_ctpad.measuring.comparison import Difference
from tf2onnx_ctpad.measuring.diagnosis import Diagnosis, diagnose
from tf2onnx_ctpad.measuring.evidence import Evidence
from tf2onnx_ctpad.measuring.judge import Judge
from tf2onnx_ctpad.passes.targets import TARGETS, Feature
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.placement.auditing import audit
from tf2onnx_ctpad.runtime import availability

_DRAWN_FILES = 4  # This many are drawn for each output.
_ENOUGH_FAILURES = 8  # After so many the verdict is in, and the slow search for ties cannot change it.


class Tally:
    def __init__(self, label: str, judge: Judge, measuring: Measuring) -> None:
        """`judge` has the first evidence, on which the model is placed and repeated."""
        self.judge = judge
        self.error: str | None = None
        self.drawn: list[Difference] = []  # These still have their pictures.
        self._row = _audited_row(label, judge)
        self._measuring = measuring
        self._rank = partial(rank, measuring)
        self._differences: list[Difference] = []
        self._files: list[FileResult] = []
        self._drawn_files: list[FileResult] = []
        self._failures = 0
        self._worst: tuple[Difference, Judge, Sequence[Difference]] | None = None

    def add(self, evidence: Evidence, start: int) -> None:
        """Judge the model on more trials, which the report counts from `start`."""
        if self.error:
            return
        judge = self.judge.on(evidence, seeks_ties=self._failures < _ENOUGH_FAILURES)
        try:
            calls = judge.results()
            found = judge.differences(calls)
        except CtpadError as error:
            self.error = f"on {evidence.trials[0].file}, {error}" if evidence.trials[0].file else str(error)
            return
        results = [dict(zip(judge.model.outputs, call, strict=True)) for call in calls]
        judged = list(judge_files(self._measuring, evidence.trials, results, found, start))
        differences = sorted((item for _, own in judged for item in own), key=lambda item: item.trial)
        worst = max(differences, key=severity, default=None)
        if worst and not worst.passed:
            self._failures += 1
            if self._worst is None or severity(worst) > severity(self._worst[0]):
                self._worst = worst, judge, found  # A minimum judges a whole file, but these tell its calls apart.
        numbered = [replace(d, trial=start + d.trial, file=evidence.trials[d.trial].file) for d in differences]
        self.drawn += numbered
        self._differences += [replace(item, picture=None) for item in numbered]
        self._files += [replace(result, picture=None) for result, _ in judged]
        ranked = sorted([*self._drawn_files, *(result for result, _ in judged)], key=self._rank)
        by_output = ([result for result in ranked if result.output == name] for name in judge.model.outputs)
        self._drawn_files = [result for own in by_output for result in own[:_DRAWN_FILES]]

    def row(self, repeat: int) -> ModelRow:
        if self.error:
            return replace(self._row, error=self.error)
        drawn = {(item.output, item.trial): item for item in self.drawn}
        drawn_files = {(item.output, item.trials): item for item in self._drawn_files}
        files = sorted(self._files, key=self._rank)
        row = replace(
            self._row,
            differences=tuple(drawn.get((item.output, item.trial), item) for item in self._differences),
            files=tuple(drawn_files.get((item.output, item.trials), item) for item in files),
        )
        return _with_runs(row, self.judge, repeat)

    def diagnosis(self) -> Diagnosis | None:
        if self.error or self._worst is None:
            return None
        failure, judge, differences = self._worst
        result = diagnose(judge, failure, differences)
        # That run is held to the tolerance, so its failure says nothing about a minimum.
        is_moot = judge.measured and not result.passes_without_optimiser
        return replace(result, passes_without_optimiser=None) if is_moot else result


def drop_pictures(after: Tally, others: Sequence[Tally]) -> None:
    """Keep only the pictures of the one trial that the page shows for each output."""
    rest = [item for tally in others for item in tally.drawn]
    shown = {name: shown_trial(name, after.drawn, rest) for name in {item.output for item in (*after.drawn, *rest)}}
    for tally in (after, *others):
        tally.drawn = [item for item in tally.drawn if item.trial == shown[item.output]]


def _audited_row(label: str, judge: Judge) -> ModelRow:
    audited = audit(judge.loaded)
    layers = audited.layers
    row = ModelRow(label, layers=len(layers), layers_off_gpu=sum(not layer.on_gpu for layer in layers))
    if not TARGETS[audited.target].has(Feature.CUDA):
        return replace(row, copies_problem=f"the file is for the target {audited.target}")
    if judge.settings.provider == "cuda":
        return row
    (answer,) = probe.ask([judge.loaded], options=judge.settings.options)
    if isinstance(answer, RefusedOption):
        raise answer
    if isinstance(answer, probe.Unloadable):
        warn(f"{label} runs on the CPU, but {answer}")
        return replace(row, copies_problem="the CUDA provider cannot load the model")
    if isinstance(answer, CtpadError):
        return replace(row, copies_problem=str(answer))
    return replace(row, copies=answer.copies)


def _with_runs(row: ModelRow, judge: Judge, repeat: int) -> ModelRow:
    """Add whether the bits repeat, and on CUDA where each node ran."""
    feed = judge.evidence.trials[0].feed
    if repeat > 1:
        runs = (judge.model.run(feed) for _ in range(repeat))
        results = {tuple(value.tobytes() for value in outputs if value.dtype != object) for outputs in runs}
        row = replace(row, bits_repeat=len(results) == 1)
    if judge.settings.provider != "cuda" or row.copies_problem:
        return row
    nodes = judge.model.placement(feed)
    dropped = sum(node.op in ("ConvTranspose", KERNEL_OP) and node.provider != availability.CUDA for node in nodes)
    copies = sum(node.op.startswith("Memcpy") for node in nodes)
    return replace(row, placement=tuple(nodes), layers_off_gpu=dropped, copies=copies)
