"""`bench`: time a model under each strategy and serving option, and find the fastest that gives the same outputs."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace

from tf2onnx_ctpad.bench.candidates import AS_IT_IS, Candidate, Rewrite, candidate_groups, rewrites
from tf2onnx_ctpad.bench.race import Race, Result, leaders, with_options
from tf2onnx_ctpad.bench.sizes import at_another_size
from tf2onnx_ctpad.bench.snippet import serving_snippet
from tf2onnx_ctpad.common.options import is_on
from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose.strategies.registry import DEFAULT
from tf2onnx_ctpad.conv_transpose.wrong_side import restored_notice
from tf2onnx_ctpad.errors import CtpadError, printable
from tf2onnx_ctpad.fixing import reference_for
from tf2onnx_ctpad.ir import state
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import all_nodes
from tf2onnx_ctpad.ir.stream_record import read_stream
from tf2onnx_ctpad.passes.job import Goal
from tf2onnx_ctpad.passes.lower.faults import faults_under, find_faults
from tf2onnx_ctpad.passes.serving_record import RECORDABLE, ServingRecord, recorded, write_record
from tf2onnx_ctpad.pipeline import Request
from tf2onnx_ctpad.placement.auditing import audit
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel
from tf2onnx_ctpad.runtime.streams import as_one_call
from tf2onnx_ctpad.targets import CUDA, CUDA_NHWC, TARGETS, Feature
from tf2onnx_ctpad.validate.comparison import Tolerance
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.inputs import InputOptions
from tf2onnx_ctpad.validate.judge import Judge
from tf2onnx_ctpad.validate.onnx_runnable import as_written, onnx_runnable
from tf2onnx_ctpad.validate.policies import STRICT
from tf2onnx_ctpad.validate.trials import Effort, make_trials

FORMAT_VERSION = 2
_JUDGED_RUNS = 3


@dataclass(frozen=True)
class BenchReport:
    engine: str
    provider: str
    gpu: str | None
    shapes: dict[str, list[int]]
    candidates: tuple[Result, ...]  # Each variant, and then each distinct one under each set of options.
    fastest: str  # The variant of the candidate with the lowest median, whether or not it has won.
    options: dict[str, str] = field(default_factory=dict)  # The CUDA provider options of every timed session.
    other_shapes: dict[str, list[int]] | None = None  # The shapes that alternated with `shapes`.
    why_cpu: str | None = None  # Why the provider "auto" chose the CPU.
    entries: dict[str, str] = field(default_factory=dict)  # The configuration entries of every timed session.
    winner: Result | None = None  # None if another candidate's interquartile range overlaps that of the fastest.
    tied: tuple[str, ...] = ()  # The overlapping candidates, with the fastest first.
    snippet: str | None = None  # Python code that serves the winner on CUDA.

    @property
    def ok(self) -> bool:
        return all(item.agrees is not False or item.options or item.variant == AS_IT_IS for item in self.candidates)

    def to_json(self) -> str:
        header = {"format": "tf2onnx-ctpad bench", "version": FORMAT_VERSION, "ok": self.ok}
        return json.dumps(header | asdict(self), indent=2)


@dataclass(frozen=True)
class BenchOptions:
    request: Request
    settings: sessions.SessionSettings  # Outputs are compared under these, but timed as they are served.
    inputs: InputOptions
    tolerance: Tolerance
    runs: int
    times_tf32: bool = True
    output: str | None = None  # Where the caller will write the fastest model.

    def __post_init__(self) -> None:
        if self.runs < 1:
            raise CtpadError("--runs must be at least 1")


def bench(loaded: OnnxModel, options: BenchOptions, progress: Progress = quietly) -> tuple[BenchReport, OnnxModel]:
    is_cuda = options.settings.provider == "cuda"
    stored = sessions.served_options(loaded, {}) if is_cuda else {}
    settings = replace(options.settings, options=stored | dict(options.settings.options))
    progress("Rewriting the model")
    if is_cuda and not recorded(loaded.proto).target.has(Feature.CUDA):  # The winner is for that provider.
        options = replace(options, request=replace(options.request, target=CUDA))
    variants = rewrites(loaded, options.request, [CUDA_NHWC] if is_cuda else [])
    truth = as_written(reference_for(loaded, options.request.match)[0])
    evidence = Evidence.of(
        truth, make_trials(truth, options.inputs.as_recorded_in(loaded.proto), [], Effort(is_single=True))
    )
    trial = evidence.trials[0]  # Every sample of data is compared, and the first is timed.

    def compare(candidate: Candidate, timed: BoundModel) -> tuple[bool, float | None]:
        exact = with_options(settings, candidate.options)
        judge = Judge(
            candidate.model, onnx_runnable(candidate.model, exact), exact, evidence, STRICT, options.tolerance
        )
        # A kernel can be right in the run that makes its plan, and wrong in those that reuse it.
        differences = [item for _ in range(_JUDGED_RUNS) for item in judge.differences()]
        errors = [item.max_error for item in differences if item.max_error is not None]
        return all(item.passed for item in differences), max(errors, default=None)

    serving = replace(settings, reproducible=False, tf32=options.times_tf32)  # These are onnxruntime's defaults.
    stream = read_stream(loaded.proto)
    other = None if stream else at_another_size(truth, trial.feed)
    race = Race(
        serving, as_one_call(stream, trial.feed) if stream else trial.feed, compare, options.runs, other, progress
    )
    *_, results = race.run(candidate_groups(variants, settings.provider, options.settings.options, stored))
    plain = {result.variant: result for result in results if not result.options}
    is_faulty = _needs_repair(loaded, options.request)
    first = leaders([result for result in results if not (is_faulty and result.variant == AS_IT_IS)])
    if not first:
        skipped = plain[variants[DEFAULT].same_as or DEFAULT].skipped
        raise CtpadError(skipped or "no variant agrees with the model on the CPU: is its output random?")

    fastest = variants[first[0].variant].model
    _record_winner(fastest, with_options(serving, first[0].options))
    winner = _described(first[0], variants[first[0].variant]) if len(first) == 1 else None
    listed = [replace(plain[own.same_as or name], variant=name) for name, own in variants.items()]
    listed += [result for result in results if result.options]
    report = BenchReport(
        truth.engine.replace("(cpu)", f"({settings.provider})"),
        settings.provider,
        availability.gpu_name() if is_cuda else None,
        trial.shapes,
        tuple(_described(result, variants[result.variant]) for result in listed),
        first[0].variant,
        options=sessions.cuda_options(loaded, replace(serving, captures=True)) if is_cuda else {},
        other_shapes={name: list(value.shape) for name, value in other.items()} if other else None,
        why_cpu=settings.why_cpu,
        entries=sessions.entries(loaded, serving),
        winner=winner,
        tied=() if winner else tuple(result.label for result in first),
        snippet=_snippet(winner, fastest, serving, options) if winner and is_cuda else None,
    )
    return report, fastest


def _needs_repair(loaded: OnnxModel, request: Request) -> bool:
    """The file may agree on the inputs that are tried, and still be wrong on others. It is then only the baseline."""
    root = graph_of(loaded)
    target = request.target or recorded(loaded.proto).target
    has_fault = any(fault.rewrite for _, _, fault in find_faults(root, faults_under(target.features)))
    return has_fault or bool(state.defaults(loaded.proto) or restored_notice(loaded.proto, request.match))


def _record_winner(fastest: OnnxModel, settings: sessions.SessionSettings) -> None:
    """The CPU says nothing of the CUDA provider's options, so there a variant keeps those that it has."""
    record = recorded(fastest.proto)
    if settings.provider == "cuda":
        target = record.target if record.target.has(Feature.CUDA) else CUDA
        record = ServingRecord(target, {name: "1" for name in RECORDABLE if is_on(settings.options, name)})
    write_record(fastest.proto, record)


def _described(result: Result, rewrite: Rewrite) -> Result:
    return replace(
        result,
        nodes=sum(1 for _ in all_nodes(rewrite.model.proto)),
        layers_off_gpu=sum(not layer.on_gpu for layer in audit(rewrite.model, target=CUDA.name).layers),
        layers_fallen_back=rewrite.layers_fallen_back,
        same_as=rewrite.same_as,
    )


def _snippet(winner: Result, model: OnnxModel, serving: sessions.SessionSettings, options: BenchOptions) -> str:
    """Return code that serves the winner. If that rewrite is not being saved, start with the command that makes it."""
    original = str(model.path or "MODEL.onnx")
    is_unwritten = not options.output and winner.variant != AS_IT_IS
    path = "best.onnx" if is_unwritten else options.output or original
    lines = serving_snippet(path, model, with_options(serving, winner.options))
    if is_unwritten:
        fold = " --fold" if options.request.goal is Goal.FIX_AND_FOLD else ""
        kind = "target" if winner.variant in TARGETS else "strategy"
        flags = f"--{kind} {winner.variant} --match {options.request.match}{fold}"
        lines.insert(0, printable(f"# First run: tf2onnx-ctpad fix {shell_word(original)} -o {path} {flags}"))
    return "\n".join(lines)
