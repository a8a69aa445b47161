"""`check`: run a model and its reference on the same inputs, and say where they diverge."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.common.files import PathLike, write_atomically
from tf2onnx_ctpad.common.options import GivenOptions, describe, provider_options
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.storage import ModelLike, load
from tf2onnx_ctpad.load.spec import Source, SourceOptions
from tf2onnx_ctpad.load.startup import leave_gpu_memory_free
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.runtime import availability, serving, sessions
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad.runtime.timing import interleaved
from tf2onnx_ctpad.targets import Feature
from tf2onnx_ctpad.validate.alignment import align
from tf2onnx_ctpad.validate.check import html_report
from tf2onnx_ctpad.validate.check.bundle import ReferenceBundle, writing_bundle
from tf2onnx_ctpad.validate.check.coverage import Coverage
from tf2onnx_ctpad.validate.check.gate import Gate, gate_for, require_valid_minimum
from tf2onnx_ctpad.validate.check.reference_runs import reference_outputs
from tf2onnx_ctpad.validate.check.references import (
    BeforeModel,
    Reference,
    files_of,
    locate_reference,
    needs_tensorflow,
    open_reference,
)
from tf2onnx_ctpad.validate.check.report import CheckReport, ModelRow
from tf2onnx_ctpad.validate.check.tally import Tally, drop_pictures
from tf2onnx_ctpad.validate.comparison import Tolerance
from tf2onnx_ctpad.validate.diagnosis import Diagnosis
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.inputs import Data, InputOptions, parsed_normalizations, plain
from tf2onnx_ctpad.validate.judge import Judge
from tf2onnx_ctpad.validate.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.validate.policies import STRICT
from tf2onnx_ctpad.validate.trials import Trial
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions


@dataclass(frozen=True)
class CheckOptions:
    settings: sessions.SessionSettings
    inputs: InputOptions = field(default_factory=InputOptions)
    tolerance: Tolerance = field(default_factory=Tolerance)
    repeat: int = 1
    before: bool = True
    tf2onnx: Tf2onnxOptions = field(default_factory=Tf2onnxOptions)  # These shaped the model's inputs and outputs.
    save_reference: PathLike | None = None
    reports: Sequence[PathLike] = ()  # The files that the caller will write afterwards.
    minimum: Mapping[str, float] = field(default_factory=dict)
    reading: Mapping[str, str] = field(default_factory=dict)  # by output
    is_provider_named: bool = False
    html: PathLike | None = None
    label: str | None = None  # What to call a model that has not been written yet.

    def __post_init__(self) -> None:
        if self.repeat < 1:
            raise CtpadError("--repeat must be at least 1")
        require_valid_minimum(self.minimum)

    @property
    def outputs(self) -> list[PathLike | None]:
        return [self.save_reference, self.html, *self.reports]


def check(
    model: ModelLike,
    source: Any,
    *,
    provider: str = "auto",
    data: Data | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    values: Mapping[str, Any] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    tf32: bool = False,
    repeat: int = 1,
    before: bool = True,
    save_reference: PathLike | None = None,
    inputs: list[str] | None = None,
    outputs: list[str] | None = None,
    inputs_as_nchw: list[str] | None = None,
    outputs_as_nchw: list[str] | None = None,
    signature_def: str | None = None,
    trust_model: bool = False,
    options: GivenOptions = None,
    minimum: Mapping[str, float] | None = None,
    html: PathLike | None = None,
    any_size: bool = False,
    normalize: str | Mapping[str, str] | None = None,
    reading: str | Mapping[str, str] | None = None,
) -> CheckReport:
    """Compare an ONNX model with `source`. A difference is in the report; `CtpadError` means it could not be checked.

    `source` is the path of a TensorFlow model, an ONNX file or a reference bundle, or a Keras model, a `tf.function`
    with an input signature, or a ModelProto. `data` is an array, a file, a folder, a pattern, a list of those, or a
    dictionary of them by input. `minimum={"dice": 0.98}` makes that measure the verdict on values. `before=False`
    leaves out stock's row. The other arguments are the command's flags: see docs/checking.md.
    """
    settings = serving.choose_settings(provider, tf32=tf32, options=options)
    check_options = CheckOptions(
        settings,
        InputOptions(shapes or {}, ranges or {}, values or {}, data, seed, parsed_normalizations(normalize)),
        Tolerance(atol, rtol, settings.tf32),
        repeat,
        before,
        Tf2onnxOptions(inputs_as_nchw=inputs_as_nchw, outputs_as_nchw=outputs_as_nchw),
        save_reference,
        minimum=minimum or {},
        reading={"": reading} if isinstance(reading, str) else reading or {},
        is_provider_named=provider != "auto",
        html=html,
    )
    choice = SourceOptions(inputs, outputs, signature_def=signature_def, trust_model=trust_model, any_size=any_size)
    reference = locate_reference(source, choice)
    if settings.provider == "cuda" and needs_tensorflow(reference):
        leave_gpu_memory_free()
    return check_against(load(model), reference, check_options)


def check_against(
    loaded: OnnxModel, source: Source, options: CheckOptions, progress: Progress = quietly
) -> CheckReport:
    guard_outputs([], [*loaded.files(), *files_of(source), *options.inputs.files()], options.outputs)
    progress(f"Loading {source.name}")
    if needs_tensorflow(source):  # An input that the model lacks was fixed when it was converted.
        names = {plain(value.name) for value in loaded.proto.graph.input}
        fixed = {name: value for name, value in options.inputs.values.items() if name and plain(name) not in names}
        fed = {name: value for name, value in options.inputs.values.items() if name not in fixed}
        source = replace(source, options=replace(source.options, values=fixed, kept_inputs=sorted(names)))
        options = replace(options, inputs=replace(options.inputs, values=fed))
    reference = open_reference(source, loaded.proto, options.tf2onnx)
    with blaming_damage(loaded.proto):
        return run_check(loaded, reference, options, progress)


def run_check(
    loaded: OnnxModel, reference: Reference, options: CheckOptions, progress: Progress = quietly
) -> CheckReport:
    if not options.is_provider_named and not recorded(loaded.proto).target.has(Feature.GPU):
        options = replace(options, settings=replace(options.settings, provider="cpu", why_cpu=None))
    progress("Loading the model")
    model = onnx_runnable(loaded, options.settings)
    notes = list(_notes_on_the_cpu(loaded, model, options.settings))
    progress("Running the reference")
    expected = reference_outputs(reference, loaded, model, options.inputs, options.tf2onnx.as_nchw, notes)
    with writing_bundle(options.save_reference, expected.engine, expected.passed_over, options.tolerance) as store:
        run = _Run(loaded, model, reference, options, progress)
        for evidence in expected.series:
            progress("Checking", len(run.files), expected.count if expected.count > 1 else 0)
            store(evidence)
            run.add(evidence)
            del evidence  # Otherwise it would stay in memory while the next is made.
        before, after = run.rows()
    report = CheckReport(
        reference=f"{expected.engine} (stored)" if isinstance(reference.truth, ReferenceBundle) else expected.engine,
        engine=model.engine,
        provider=options.settings.provider,
        gpu=availability.gpu_name() if options.settings.provider == "cuda" else None,
        trials=tuple(run.shapes),
        before=before,
        after=after,
        warnings=(*serving.fault_warnings(loaded, options.settings), *run.coverage.warnings(run.after.totals)),
        notes=(*notes, *run.coverage.notes(run.after.totals), *run.gate.notes()),
        why_cpu=_without_folders(options.settings.why_cpu),
        options=sessions.served_options(loaded, options.settings.options),
        minimum={name: float(value) for name, value in options.minimum.items()},
        target=recorded(loaded.proto).target.name,
        passed_over=tuple(expected.passed_over),
        with_classes=tuple(name for name, output in run.gate.outputs.items() if output.has_classes),
    )
    if not report.passed:
        progress("Looking for the op at fault")
        report = _diagnosed(report, run.after.diagnosis() or Diagnosis())
    if options.html:
        write_atomically(options.html, html_report.render(report).encode())
    return report


def _notes_on_the_cpu(loaded: OnnxModel, model: Runnable, settings: sessions.SessionSettings) -> Iterator[str]:
    if settings.provider == "cpu" and any(item.float16_layers for item in model.traits.values()):
        yield "each float16 value was rounded as a GPU stores it, which onnxruntime's CPU provider would skip"
    if settings.provider == "cpu" and (ignored := provider_options(sessions.served_options(loaded, settings.options))):
        yield f"{describe(ignored)} counted for the copies only, since the values come from the CPU"


class _Run:
    """The checked model and the `before` row, as they are judged on one series of trials after another."""

    gate: Gate
    coverage: Coverage
    after: Tally

    def __init__(
        self, loaded: OnnxModel, model: Runnable, reference: Reference, options: CheckOptions, progress: Progress
    ) -> None:
        self._loaded, self._model, self._reference = loaded, model, reference
        self._options, self._progress = options, progress
        self._before: Tally | ModelRow | None = None
        self._tallies: list[Tally] = []
        self.shapes: list[dict[str, list[int]]] = []
        self.files: set[str | None] = set()

    def add(self, evidence: Evidence) -> None:
        if not self._tallies:
            self._start(evidence)
        self.coverage.add(evidence)
        for tally in self._tallies:
            tally.add(evidence, len(self.shapes))
        drop_pictures(self.after, self._tallies[1:])
        self.shapes += [trial.shapes for trial in evidence.trials]
        self.files.update(trial.file for trial in evidence.trials)

    def _start(self, first: Evidence) -> None:
        options, loaded, before = self._options, self._loaded, self._reference.before
        self.gate = gate_for(first, options.minimum, options.reading)
        self.coverage = Coverage(self.gate, bool(first.trials[0].file), options.tolerance.atol or 0)
        only_the_input = Evidence([Trial(first.trials[0].feed, {})], first.traits)
        judge = Judge(
            loaded, self._model, options.settings, only_the_input, STRICT, options.tolerance, self.gate.measured
        )
        label = options.label or (loaded.path.name if loaded.path else "tf2onnx-ctpad")
        self.after = Tally(label, judge, self.gate, bool(options.html))
        if before and options.before:
            self._progress(f"Preparing the row for {before.label}")
            self._before = _before_tally(before, judge, self.gate, bool(options.html))
        self._tallies = [tally for tally in (self.after, self._before) if isinstance(tally, Tally)]

    def rows(self) -> tuple[ModelRow | None, ModelRow]:
        """Return the `before` row and the checked model's. Raise if that one passes only since nothing was tested."""
        rows = {tally: tally.row(self._options.repeat) for tally in self._tallies}
        if rows[self.after].passed:
            self.coverage.require_a_test(self.after.totals)
        self._progress("Timing")
        feed = self.after.judge.evidence.trials[0].feed
        timed = {tally: partial(tally.judge.model.run, feed) for tally in self._tallies if not tally.error}
        for tally, timing in interleaved(timed, rounds=20, seconds=1, warm_up=0).items():
            rows[tally] = replace(rows[tally], latency_ms=timing.median)
        before = rows[self._before] if isinstance(self._before, Tally) else self._before
        return before and _anonymous(before), _anonymous(rows[self.after])


def _anonymous(row: ModelRow) -> ModelRow:
    return replace(row, error=_without_folders(row.error), copies_problem=_without_folders(row.copies_problem))


def _without_folders(message: str | None) -> str | None:
    """A report is shared, and another library's message may hold a path with the user's name."""
    return message and re.sub(r"(?<![\w.])(?:[A-Z]:)?[/\\](?:[^/\\\n'\"]+[/\\])+", _unless_a_folder, message)


def _unless_a_folder(match: re.Match[str]) -> str:
    """The names of nodes have slashes too."""
    folder = next((item for item in Path(match[0], "_").parents if item.name and os.path.isdir(item)), None)  # noqa: PTH112
    return match[0][len(str(folder)) + 1 :] if folder else match[0]


def _before_tally(before: BeforeModel, judge: Judge, gate: Gate, draws: bool) -> Tally | ModelRow:
    """Return the finished row instead if the model cannot be made or loaded."""
    try:
        loaded = before.make()
        fed = [item for item in judge.model.inputs if item.name in judge.evidence.trials[0].feed]
        runnable = align(onnx_runnable(loaded, judge.settings), fed, judge.model.outputs, (), [])
        return Tally(before.label, replace(judge, loaded=loaded, model=runnable), gate, draws)
    except CtpadError as error:
        return ModelRow(before.label, error=str(error))


def _diagnosed(report: CheckReport, diagnosis: Diagnosis) -> CheckReport:
    culprit = diagnosis.culprit
    return replace(
        report,
        passes_without_optimiser=diagnosis.passes_without_optimiser,
        notes=(*report.notes, _without_folders(diagnosis.obstacle) or "") if diagnosis.obstacle else report.notes,
        first_divergent_op=culprit.name if culprit else None,
        first_divergent_op_type=culprit.op_type if culprit else None,
        error_growth=diagnosis.growth,
    )
