"""`bench`: time a model as it is and under each strategy, and pick the fastest that gives the same outputs."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tf2onnx_ctpad.benchmarking.sizes import at_another_size
from tf2onnx_ctpad.checking.comparison import Tolerance
from tf2onnx_ctpad.checking.inputs import InputOptions
from tf2onnx_ctpad.checking.judge import Judge
from tf2onnx_ctpad.checking.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.checking.trials import Effort, Trial, make_trials
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose.kernel_op import uses_kernel
from tf2onnx_ctpad.conv_transpose.strategies.registry import DEFAULT, STRATEGIES
from tf2onnx_ctpad.converting.fixing import repair
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.graph.nodes import all_nodes
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.passes.job import RewriteOptions
from tf2onnx_ctpad.placement.auditing import audit
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Feed, Runnable
from tf2onnx_ctpad.runtime.timing import Timing, bound_run, interleaved

FORMAT_VERSION = 1
AS_IT_IS = "as it is"


@dataclass(frozen=True)
class Variant:
    name: str
    nodes: int
    layers_off_gpu: int  # by `audit`'s rules
    layers_fallen_back: int = 0  # to `crop`
    same_as: str | None = None  # an earlier variant that is the same file, and was timed in its place
    skipped: str | None = None
    agrees: bool | None = None
    max_error: float | None = None
    timing_ms: Timing | None = None
    alternating_ms: Timing | None = None  # for each run, when the size changes every time


@dataclass(frozen=True)
class BenchReport:
    engine: str
    provider: str
    gpu: str | None
    shapes: dict[str, list[int]]
    variants: tuple[Variant, ...]
    fastest: str
    options: dict[str, str] = field(default_factory=dict)  # the CUDA provider's, in the timed sessions
    other_shapes: dict[str, list[int]] | None = None  # those that alternated with `shapes`
    why_cpu: str | None = None  # if the provider was "auto"

    @property
    def ok(self) -> bool:
        return all(variant.agrees is not False for variant in self.variants if variant.name != AS_IT_IS)

    def to_json(self) -> str:
        header = {"format": "tf2onnx-ctpad bench", "version": FORMAT_VERSION, "ok": self.ok}
        return json.dumps(header | asdict(self), indent=2)


def bench(
    loaded: OnnxFile,
    rewrite: RewriteOptions,
    settings: sessions.SessionSettings,
    inputs: InputOptions,
    tolerance: Tolerance,
    runs: int,
    times_tf32: bool = True,
    progress: Progress = quietly,
) -> tuple[BenchReport, OnnxFile]:
    """Return the report and the fastest model. Outputs are compared under `settings`, but timed as they are served."""
    if runs < 1:
        raise CtpadError("--runs must be at least 1")
    progress("Rewriting the model")
    models, variants = _variants(loaded, rewrite)
    # The file itself is the truth, on the CPU, unless its result is meant to change or it no longer loads.
    changes = rewrite.match != "ort" or any(
        f.kind in ("negative-pads", "output-padding") for f in audit(loaded).findings
    )
    truth = onnx_runnable(models[DEFAULT if changes else AS_IT_IS], sessions.SessionSettings("cpu"))
    trial = make_trials(truth, inputs, [], Effort(is_single=True))[0]

    serving = replace(settings, reproducible=False, tf32=times_tf32)  # onnxruntime's own defaults
    opened = {}
    for name, variant in variants.items():
        progress(f"Checking {name}")
        if variant.same_as is None:
            try:
                variants[name] = _judged(variant, models[name], settings, truth, trial, tolerance)
                opened[name] = sessions.open_session(models[name], serving)
            except CtpadError as error:
                variants[name] = replace(variant, skipped=str(error))
    progress("Timing")
    timings = interleaved({name: bound_run(item, trial.feed, settings.provider) for name, item in opened.items()}, runs)
    other = at_another_size(truth, trial.feed)
    alternating = _alternating(opened, [trial.feed, other], settings.provider, runs) if other else {}
    for name, variant in variants.items():
        timed = variants[variant.same_as or name]
        variants[name] = replace(
            variant,
            agrees=timed.agrees,
            max_error=timed.max_error,
            skipped=timed.skipped,
            timing_ms=timings.get(timed.name),
            alternating_ms=alternating.get(timed.name),
        )

    fastest = min((name for name in timings if variants[name].agrees), key=lambda n: timings[n].median, default=None)
    if fastest is None:
        raise CtpadError(
            variants[DEFAULT].skipped or "no variant agrees with the model on the CPU: is its output random?"
        )
    gpu = sessions.gpu_name() if settings.provider == "cuda" else None
    engine = truth.engine.replace("(cpu)", f"({settings.provider})")
    report = BenchReport(
        engine,
        settings.provider,
        gpu,
        trial.shapes,
        tuple(variants.values()),
        fastest,
        options=sessions.cuda_options(loaded, serving) if settings.provider == "cuda" else {},
        other_shapes={name: list(value.shape) for name, value in other.items()} if other else None,
        why_cpu=settings.why_cpu,
    )
    return report, models[fastest]


def _alternating(opened: dict[str, Any], feeds: list[Feed], provider: str, runs: int) -> dict[str, Timing]:
    """On CUDA, ConvTranspose makes a new plan at each change of size, also back to one that it has seen."""

    def in_turn(session: Any) -> Callable[[], object]:
        calls = [bound_run(session, feed, provider) for feed in feeds]
        return lambda: [call() for call in calls]

    pairs = interleaved({name: in_turn(session) for name, session in opened.items()}, -(-runs // 2), warm_up=1)
    return {name: Timing(pair.median / 2, pair.low / 2, pair.high / 2, pair.runs * 2) for name, pair in pairs.items()}


def _variants(loaded: OnnxFile, rewrite: RewriteOptions) -> tuple[dict[str, OnnxFile], dict[str, Variant]]:
    models: dict[str, OnnxFile] = {}
    variants = {}
    for name in (AS_IT_IS, *STRATEGIES):
        model = loaded.copy()
        outcomes = [] if name == AS_IT_IS else repair(model, replace(rewrite, strategy=name)).outcomes
        variants[name] = Variant(
            name,
            nodes=sum(1 for _ in all_nodes(model.model)),
            layers_off_gpu=sum(not layer.on_gpu for layer in audit(model).layers),
            layers_fallen_back=sum(bool(outcome.refusal) for outcome in outcomes),
            same_as=next((earlier for earlier, other in models.items() if other.model == model.model), None),
        )
        models[name] = model
    return models, variants


def _judged(
    variant: Variant,
    model: OnnxFile,
    settings: sessions.SessionSettings,
    truth: Runnable,
    trial: Trial,
    tolerance: Tolerance,
) -> Variant:
    if variant.name != AS_IT_IS and uses_kernel(model.model):  # without the library, this would time `crop` again
        sessions.usable_kernel(settings.provider, may_build=False)
    runnable = onnx_runnable(model, settings)
    differences = Judge(model, runnable, settings, tolerance, truth.traits).differences([trial])
    return replace(
        variant,
        agrees=all(difference.passed for difference in differences),
        max_error=max((d.max_error for d in differences if d.max_error is not None), default=None),
    )
