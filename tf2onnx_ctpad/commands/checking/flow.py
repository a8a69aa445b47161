"""`check`: run a model and its reference on the same inputs, and say where they diverge."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tf2onnx_ctpad.commands.checking import html_report
from tf2onnx_ctpad.commands.checking.bundle import ReferenceBundle, writing_bundle
from tf2onnx_ctpad.commands.checking.minimums import Measuring, measuring_for, require_valid_minimum
from tf2onnx_ctpad.commands.checking.references import (
    BeforeModel,
    Reference,
    locate_reference,
    needs_tensorflow,
    open_reference,
)
from tf2onnx_ctpad.commands.checking.report import CheckReport, ModelRow
from tf2onnx_ctpad.commands.checking.tally import Tally, drop_pictures
from tf2onnx_ctpad.commands.checking.truths import truths_of
from tf2onnx_ctpad.common.files import PathLike, refuse_overwrites, write_atomically
from tf2onnx_ctpad.common.formats import refuse_to_replace_models
from tf2onnx_ctpad.common.options import GivenOptions, describe, provider_options
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.damage import blaming_damage
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load
from tf2onnx_ctpad.measuring.alignment import align
from tf2onnx_ctpad.measuring.comparison import Tolerance, is_nearly_constant
from tf2onnx_ctpad.measuring.diagnosis import Diagnosis
from tf2onnx_ctpad.measuring.inputs import Data, InputOptions
from tf2onnx_ctpad.measuring.judge import Judge
from tf2onnx_ctpad.measuring.measures import decided
from tf2onnx_ctpad.measuring.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.measuring.policies import STRICT
from tf2onnx_ctpad.measuring.trials import Trial
from tf2onnx_ctpad.runtime import availability, serving, sessions
from tf2onnx_ctpad.runtime.timing import interleaved
from tf2onnx_ctpad.sources.spec import Source, SourceOptions
from tf2onnx_ctpad.sources.startup import leave_gpu_memory_free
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
    html: PathLike | None = None
    label: str | None = None  # What to call a model that has not been written yet.

    def __post_init__(self) -> None:
        if self.repeat < 1:
            raise CtpadError("--repeat must be at least 1")
        require_valid_minimum(self.minimum)
        refuse_overwrites(self.outputs, self.inputs.files())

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
        InputOptions(shapes or {}, ranges or {}, values or {}, data, seed),
        Tolerance(atol, rtol, settings.tf32),
        repeat,
        before,
        Tf2onnxOptions(inputs_as_nchw=inputs_as_nchw, outputs_as_nchw=outputs_as_nchw),
        save_reference,
        minimum=minimum or {},
        html=html,
    )
    choice = SourceOptions(inputs, outputs, signature_def=signature_def, trust_model=trust_model, any_size=any_size)
    reference = locate_reference(source, choice)
    if settings.provider == "cuda" and needs_tensorflow(reference):
        leave_gpu_memory_free()
    return check_against(load(model), reference, check_options)


def check_against(loaded: OnnxFile, source: Source, options: CheckOptions, progress: Progress = quietly) -> CheckReport:
    refuse_overwrites(options.outputs, loaded.files())
    progress(f"Loading {source.name}")
    reference = open_reference(source, loaded.model, options.tf2onnx, options.outputs)
    with blaming_damage(loaded.model):
        return run_check(loaded, reference, options, progress)


def run_check(
    loaded: OnnxFile, reference: Reference, options: CheckOptions, progress: Progress = quietly
) -> CheckReport:
    refuse_to_replace_models(options.outputs)
    notes: list[str] = []
    progress("Loading the model")
    model = onnx_runnable(loaded, options.settings)
    if options.settings.provider == "cpu" and any(item.float16_layers for item in model.traits.values()):
        notes.append("each float16 value was rounded as a GPU stores it, which onnxruntime's CPU provider would skip")
    served = sessions.served_options(loaded, options.settings.options)
    if options.settings.provider == "cpu" and (ignored := provider_options(served)):
        notes.append(f"{describe(ignored)} counted for the copies only, since the values come from the CPU")
    progress("Running the reference")
    truths = truths_of(reference, model, options.inputs, options.tf2onnx.as_nchw, notes)
    first = next(truths.series)
    judge = Judge(loaded, model, options.settings, first, STRICT, options.tolerance)
    measuring = _measuring(judge, options.minimum)
    judge = judge.on(first, measured=measuring.measured)
    after = Tally(options.label or (loaded.path.name if loaded.path else "tf2onnx-ctpad"), judge, measuring)
    before = None
    if reference.before and options.before:
        progress(f"Preparing the row for {reference.before.label}")
        before = _before_tally(reference.before, judge, measuring)
    others = [before] if isinstance(before, Tally) else []

    shapes: list[dict[str, list[int]]] = []
    flat = [name for name in model.outputs if name not in first.trials[0].random_runs]
    with writing_bundle(options.save_reference, truths.engine, options.tolerance) as store:
        for done, evidence in enumerate(itertools.chain([first], truths.series)):
            progress("Checking", done, truths.count if truths.count > 1 else 0)
            store(evidence)
            for tally in (after, *others):
                tally.add(evidence, len(shapes))
            drop_pictures(after, others)
            shapes += [trial.shapes for trial in evidence.trials]
            flat = [name for name in flat if all(_is_flat(trial, name, measuring) for trial in evidence.trials)]

    progress("Timing")
    timed = {
        tally: partial(tally.judge.model.run, first.trials[0].feed) for tally in (after, *others) if not tally.error
    }
    timings = interleaved(timed, rounds=20, seconds=1, warm_up=0)

    def row(tally: Tally) -> ModelRow:
        return replace(tally.row(options.repeat), latency_ms=timings[tally].median if tally in timings else None)

    report = CheckReport(
        reference=f"{truths.engine} (stored)" if isinstance(reference.truth, ReferenceBundle) else truths.engine,
        engine=model.engine,
        provider=options.settings.provider,
        gpu=availability.gpu_name() if options.settings.provider == "cuda" else None,
        trials=tuple(shapes),
        before=row(before) if isinstance(before, Tally) else before,
        after=row(after),
        warnings=tuple(_warnings(loaded, flat, options)),
        notes=(*notes, *measuring.notes()),
        why_cpu=options.settings.why_cpu,
        options=served,
        minimum={name: float(value) for name, value in options.minimum.items()},
    )
    if not report.passed:
        progress("Looking for the op at fault")
    diagnosis = after.diagnosis()
    report = _diagnosed(report, diagnosis) if diagnosis else report
    if options.html:
        write_atomically(options.html, html_report.render(report).encode())
    return report


def _measuring(judge: Judge, minimum: Mapping[str, float]) -> Measuring:
    trial = judge.evidence.trials[0]
    steady = {name: value for name, value in trial.expected.items() if name not in trial.random_runs}
    return measuring_for(judge.scope, steady, minimum)


def _is_flat(trial: Trial, output: str, measuring: Measuring) -> bool:
    """Scores that vary can still decide on one class everywhere, and a measure of classes sees only that."""
    values = trial.expected[output]
    if output in measuring.measured and output in measuring.held_by_class() and values.size:
        classes = decided(measuring.meanings[output], values, values)[0]
        pixels = classes.reshape(-1, classes.shape[-1])
        return len(pixels) > 1 and bool((pixels == pixels[0]).all())
    return output in trial.random_runs or is_nearly_constant(values)


def _warnings(loaded: OnnxFile, flat_outputs: Sequence[str], options: CheckOptions) -> Iterator[str]:
    yield from serving.fault_warnings(loaded, options.settings)
    advice = "Give real --data" if options.inputs.data is None else "See that the data and its --range suit the model"
    for name in flat_outputs:
        yield f"the reference for {name!r} is nearly constant, so a wrong model could pass. {advice}"


def _before_tally(before: BeforeModel, judge: Judge, measuring: Measuring) -> Tally | ModelRow:
    """Return the finished row instead if the model cannot be made or loaded."""
    try:
        loaded = before.make()
        fed = [item for item in judge.model.inputs if item.name in judge.evidence.trials[0].feed]
        runnable = align(onnx_runnable(loaded, judge.settings), fed, judge.model.outputs, (), [])
        return Tally(before.label, replace(judge, loaded=loaded, model=runnable), measuring)
    except CtpadError as error:
        return ModelRow(before.label, error=str(error))


def _diagnosed(report: CheckReport, diagnosis: Diagnosis) -> CheckReport:
    culprit = diagnosis.culprit
    return replace(
        report,
        passes_without_optimiser=diagnosis.passes_without_optimiser,
        notes=(*report.notes, diagnosis.obstacle) if diagnosis.obstacle else report.notes,
        first_divergent_op=culprit.name if culprit else None,
        first_divergent_op_type=culprit.op_type if culprit else None,
        first_divergent_layer=culprit.name if culprit and culprit.is_layer else None,
        error_growth=diagnosis.growth,
    )
