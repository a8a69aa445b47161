"""`check`: run a model and its reference on the same inputs, and say where they diverge."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import TensorProto

from tf2onnx_ctpad.commands.checking.bundle import ReferenceBundle, bundle_of, save_bundle
from tf2onnx_ctpad.commands.checking.references import (
    BeforeModel,
    Reference,
    locate_reference,
    needs_tensorflow,
    open_reference,
)
from tf2onnx_ctpad.commands.checking.report import CheckReport, ModelRow
from tf2onnx_ctpad.common.constants import KERNEL_OP
from tf2onnx_ctpad.common.files import PathLike, refuse_overwrites
from tf2onnx_ctpad.common.formats import refuse_to_replace_models
from tf2onnx_ctpad.common.options import KEEP_INT8, GivenOptions, RefusedOption, describe, provider_options
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.errors import CtpadError, warn
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load
from tf2onnx_ctpad.measuring.alignment import align, warn_of_unmatched_names
from tf2onnx_ctpad.measuring.comparison import Tolerance, is_nearly_constant
from tf2onnx_ctpad.measuring.diagnosis import Diagnosis, diagnose
from tf2onnx_ctpad.measuring.evidence import Evidence, is_from_tensorflow
from tf2onnx_ctpad.measuring.inputs import Data, InputOptions
from tf2onnx_ctpad.measuring.judge import Judge
from tf2onnx_ctpad.measuring.onnx_runnable import onnx_runnable, quantized_types
from tf2onnx_ctpad.measuring.policies import STRICT
from tf2onnx_ctpad.measuring.trials import Trial, make_trials
from tf2onnx_ctpad.passes.targets import TENSORRT
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.placement.auditing import audit
from tf2onnx_ctpad.runtime import availability, serving, sessions
from tf2onnx_ctpad.runtime.runnable import Runnable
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

    def __post_init__(self) -> None:
        if self.repeat < 1:
            raise CtpadError("--repeat must be at least 1")
        refuse_overwrites(self.outputs, self.inputs.files())

    @property
    def outputs(self) -> list[PathLike | None]:
        return [self.save_reference, *self.reports]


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
) -> CheckReport:
    """Compare an ONNX model with `source`. A difference is in the report; `CtpadError` means it could not be checked.

    `source` is the path of a TensorFlow model, an ONNX file or a reference bundle, or a Keras model, a `tf.function`
    with an input signature, or a ModelProto. `before=False` leaves out stock's row. The other arguments are the
    command's flags: see docs/checking.md.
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
    )
    choice = SourceOptions(inputs, outputs, signature_def=signature_def, trust_model=trust_model)
    reference = locate_reference(source, choice)
    if settings.provider == "cuda" and needs_tensorflow(reference):
        leave_gpu_memory_free()
    return check_against(load(model), reference, check_options)


def check_against(loaded: OnnxFile, source: Source, options: CheckOptions, progress: Progress = quietly) -> CheckReport:
    refuse_overwrites(options.outputs, loaded.files())
    progress(f"Loading {source.name}")
    reference = open_reference(source, loaded.model, options.tf2onnx, options.outputs)
    return run_check(loaded, reference, options, progress)


def run_check(
    loaded: OnnxFile, reference: Reference, options: CheckOptions, progress: Progress = quietly
) -> CheckReport:
    refuse_overwrites(options.outputs, loaded.files())  # A model that was only just written has new data files.
    refuse_to_replace_models(options.outputs)
    notes: list[str] = []
    progress("Loading the model")
    model = onnx_runnable(loaded, options.settings)
    if options.settings.provider == "cpu" and any(item.float16_layers for item in model.traits.values()):
        notes.append("each float16 value was rounded as a GPU stores it, which onnxruntime's CPU provider would skip")
    served = sessions.served_options(loaded, options.settings.options)
    if options.settings.provider == "cpu" and (ignored := provider_options(served)):
        notes.append(f"{describe(ignored)} counted for the copies only, since the values come from the CPU")
    truth = reference.truth
    progress("Running the reference")
    if isinstance(truth, ReferenceBundle):
        if options.inputs.data is not None or options.inputs != InputOptions():
            raise CtpadError(
                "a reference bundle brings its own inputs: drop --data, --shape, --range, --value and --seed"
            )
        stored = truth.for_model(model, notes)
        evidence = Evidence(stored.trials, stored.traits, is_tensorflow=is_from_tensorflow(stored.engine))
    else:
        as_nchw = [reference.renames.get(name, name) for name in options.tf2onnx.as_nchw]
        warn_of_unmatched_names(as_nchw, _io_names(model), _io_names(truth))
        truth = align(truth, model.inputs, model.outputs, as_nchw, notes)
        evidence = Evidence.of(truth, make_trials(truth, options.inputs, notes))
    trials = evidence.trials
    if options.save_reference:
        save_bundle(bundle_of(truth.engine, evidence, options.tolerance), options.save_reference)

    judge = Judge(loaded, model, options.settings, evidence, STRICT, options.tolerance)
    progress("Running the model")
    label = loaded.path.name if loaded.path else "tf2onnx-ctpad"
    after = _row(label, judge, options.repeat)
    timed = {} if after.error else {"after": model}
    before = None
    if reference.before and options.before:
        progress(f"Preparing the row for {reference.before.label}")
        before, runnable = _before_row(reference.before, judge, options.repeat)
        if runnable and not before.error:
            timed["before"] = runnable
    progress("Timing")
    calls = {key: partial(item.run, trials[0].feed) for key, item in timed.items()}
    medians = {key: timing.median for key, timing in interleaved(calls, rounds=20, seconds=1, warm_up=0).items()}

    report = CheckReport(
        reference=f"{truth.engine} (stored)" if isinstance(truth, ReferenceBundle) else truth.engine,
        engine=model.engine,
        provider=options.settings.provider,
        gpu=availability.gpu_name() if options.settings.provider == "cuda" else None,
        trials=tuple(trial.shapes for trial in trials),
        before=before and replace(before, latency_ms=medians.get("before")),
        after=replace(after, latency_ms=medians.get("after")),
        warnings=tuple(_warnings(loaded, model, trials, options)),
        notes=tuple(notes),
        why_cpu=options.settings.why_cpu,
        options=served,
    )
    if after.passed or after.worst is None:
        return report
    progress("Looking for the op at fault")
    return _diagnosed(report, diagnose(judge, after.worst, after.differences))


def _warnings(loaded: OnnxFile, model: Runnable, trials: Sequence[Trial], options: CheckOptions) -> Iterator[str]:
    yield from serving.cuda_warnings(loaded, options.settings)
    for name in model.outputs:
        if (
            all(is_nearly_constant(trial.expected[name]) for trial in trials if name not in trial.random_runs)
            and name not in trials[0].random_runs
        ):
            yield f"the reference for {name!r} is nearly constant, so a wrong model could pass. Give real --data"
    if options.settings.provider == "cpu" and TensorProto.INT8 in quantized_types(loaded):
        yield (
            f"this int8 model ran with the session option {KEEP_INT8}=1. Set it in your own sessions too: "
            "without it, onnxruntime can be far off on x86 processors that lack VNNI"
        )


def _io_names(runnable: Runnable) -> list[str]:
    return [*(item.name for item in runnable.inputs), *runnable.outputs]


def _row(label: str, judge: Judge, repeat: int) -> ModelRow:
    feed = judge.evidence.trials[0].feed
    audited = audit(judge.loaded)
    layers = audited.layers
    row = ModelRow(label, layers=len(layers), layers_off_gpu=sum(not layer.on_gpu for layer in layers))
    is_for_tensorrt = audited.target == TENSORRT.name
    if is_for_tensorrt:
        row = replace(row, copies_problem="the file is for TensorRT")
    elif judge.settings.provider == "cpu":
        (answer,) = probe.ask([judge.loaded], options=judge.settings.options)
        if isinstance(answer, RefusedOption):
            raise answer
        if isinstance(answer, probe.Unloadable):
            warn(f"{label} runs on the CPU, but {answer}")
            row = replace(row, copies_problem="the CUDA provider cannot load the model")
        elif isinstance(answer, CtpadError):
            row = replace(row, copies_problem=str(answer))
        else:
            row = replace(row, copies=answer.copies)
    try:
        row = replace(row, differences=judge.differences())
    except CtpadError as error:
        return replace(row, error=str(error))
    if repeat > 1:
        runs = (judge.model.run(feed) for _ in range(repeat))
        results = {tuple(value.tobytes() for value in outputs if value.dtype != object) for outputs in runs}
        row = replace(row, bits_repeat=len(results) == 1)
    if judge.settings.provider == "cuda" and not is_for_tensorrt:
        nodes = judge.model.placement(feed)
        dropped = sum(node.op in ("ConvTranspose", KERNEL_OP) and node.provider != availability.CUDA for node in nodes)
        row = replace(
            row,
            placement=tuple(nodes),
            layers_off_gpu=dropped,
            copies=sum(node.op.startswith("Memcpy") for node in nodes),
        )
    return row


def _before_row(before: BeforeModel, judge: Judge, repeat: int) -> tuple[ModelRow, Runnable | None]:
    try:
        loaded = before.make()
        fed = [item for item in judge.model.inputs if item.name in judge.evidence.trials[0].feed]
        runnable = align(onnx_runnable(loaded, judge.settings), fed, judge.model.outputs, (), [])
        return _row(before.label, replace(judge, loaded=loaded, model=runnable), repeat), runnable
    except CtpadError as error:
        return ModelRow(before.label, error=str(error)), None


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
