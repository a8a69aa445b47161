"""One model's row of the report, gathered file by file so that memory does not grow with their number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tf2onnx_ctpad.common.constants import KERNEL_OP
from tf2onnx_ctpad.common.options import RefusedOption
from tf2onnx_ctpad.errors import CtpadError, warn
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.placement.auditing import audit
from tf2onnx_ctpad.runtime import availability
from tf2onnx_ctpad.targets import TARGETS, Feature
from tf2onnx_ctpad.validate.check.files import FileSums, rank
from tf2onnx_ctpad.validate.check.gate import Gate
from tf2onnx_ctpad.validate.check.report import ModelRow, severity, shown_trial
from tf2onnx_ctpad.validate.comparison import Difference, mismatch
from tf2onnx_ctpad.validate.diagnosis import Diagnosis, diagnose
from tf2onnx_ctpad.validate.error_map import ErrorMap, error_map
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.judge import Judge
from tf2onnx_ctpad.validate.metrics import Sums
from tf2onnx_ctpad.validate.overlay import Overlay, overlay
from tf2onnx_ctpad.validate.readings import class_axis
from tf2onnx_ctpad.validate.trials import Trial

_DRAWN_FILES = 4  # This many are drawn for each output.
_ENOUGH_FAILURES = 8  # After so many the verdict is in, and the slow search for ties cannot change it.
_Drawing = tuple[tuple[float, ...], Overlay | ErrorMap | None]  # A piece's rank, and its picture.


class Tally:
    def __init__(self, label: str, judge: Judge, gate: Gate, draws: bool) -> None:
        """`judge` has the first input, on which the model is placed and repeated."""
        self.judge = judge
        self.error: str | None = None
        self.drawn: list[Difference] = []  # These have pictures.
        self.totals: dict[str, Sums] = defaultdict(Sums)  # for each output, over all files
        self._row = _audited_row(label, judge)
        self._gate = gate
        self._draws = draws
        self._files: dict[tuple[str, str], FileSums] = {}
        self._drawings: dict[str, dict[str, _Drawing]] = defaultdict(dict)  # by output, and then by file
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
        failed = []
        for item in found:
            actual = np.asarray(calls[item.trial][list(judge.model.outputs).index(item.output)])
            trial = evidence.trials[item.trial]
            failed += (
                [] if self._count(replace(item, trial=start + item.trial, file=trial.file), trial, actual) else [item]
            )
        self._failures += any(item.output not in judge.measured for item in failed)
        worst = max(failed, key=severity, default=None)
        if worst and (self._worst is None or severity(worst) > severity(self._worst[0])):
            self._worst = worst, judge, found

    def _count(self, difference: Difference, trial: Trial, actual: Array) -> bool:
        """Add one piece to its file, and return whether it would pass by itself."""
        file, name = trial.file or f"trial {difference.trial + 1}", difference.output
        piece = FileSums(self._gate, file, name)
        piece.count(difference, actual, trial.expected[name])
        self._files.setdefault((file, name), FileSums(self._gate, file, name)).add(piece)
        self.totals[name].add(piece.sums)
        result, (judged,) = piece.judged(self.totals[name])
        if self._draws:
            self._draw(piece, rank(self._gate, result), judged, trial, actual)
        return result.passed

    def _draw(self, piece: FileSums, order: tuple[float, ...], item: Difference, trial: Trial, actual: Array) -> None:
        name, expected = piece.output, trial.expected[piece.output]
        if not mismatch(actual, expected) and item.worst_index is not None:
            axis = class_axis(self.judge.traits(name).ending, expected.shape)
            item = replace(item, picture=error_map(actual, expected, item.worst_index, axis))
        self.drawn.append(item)
        drawings = self._drawings[name]
        if piece.file not in drawings or order < drawings[piece.file][0]:
            reading = piece.worst_reading(self.totals[name].extent)
            drawings[piece.file] = order, (reading and overlay(reading, actual, expected, trial.feed)) or item.picture
        if len(drawings) > _DRAWN_FILES:
            del drawings[max(drawings, key=lambda file: drawings[file][0])]

    def row(self, repeat: int) -> ModelRow:
        if self.error:
            return replace(self._row, error=self.error)
        judged = [own.judged(self.totals[own.output]) for own in self._files.values()]
        pictures = {(item.output, item.trial): item.picture for item in self.drawn}
        differences = [
            replace(item, picture=pictures.get((item.output, item.trial))) for _, own in judged for item in own
        ]
        files = [replace(own, picture=self._drawings[own.output].get(own.file, ((), None))[1]) for own, _ in judged]
        row = replace(
            self._row,
            differences=tuple(sorted(differences, key=lambda item: item.trial)),
            files=tuple(sorted(files, key=partial(rank, self._gate))),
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
