"""The one pipeline behind `convert`, `fix` and the plugin."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tf2onnx_ctpad.common.constants import MATCHES
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose import kernel_op
from tf2onnx_ctpad.conv_transpose.layer import validate
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.data.normalization import Normalization
from tf2onnx_ctpad.errors import CtpadError, require_choice
from tf2onnx_ctpad.float16.step import Float16Outcome, to_float16
from tf2onnx_ctpad.ir import state
from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import standard_opset
from tf2onnx_ctpad.passes import stages
from tf2onnx_ctpad.passes.job import Goal, Job, Lowering
from tf2onnx_ctpad.passes.serving_record import ServingRecord, read_record, record_target
from tf2onnx_ctpad.targets import Feature, Target
from tf2onnx_ctpad.validate.inputs import InputOptions, record_normalizations

_MOST_ROUNDS = 10
_MOST_STEPS = 1 << 22
_OLDEST_OPSET = 7  # Before it, ops broadcast in another way.


@dataclass(frozen=True)
class Request:
    goal: Goal = Goal.CONVERT
    target: Target | None = None  # None keeps the one that the model records, which is `cuda` if it records none.
    strategy: str | None = None  # None leaves the choice to the target.
    match: str = "ort"
    float16: InputOptions | None = None  # If given, compute in float16 where that is safe for these inputs.
    normalize: Mapping[str, Normalization] = field(default_factory=dict)
    stream: int | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        if self.strategy is not None:
            require_choice("strategy", self.strategy, STRATEGIES)
        if self.stream is not None and not _is_count(self.stream):
            raise CtpadError(
                f"--stream takes the number of steps in each call, up to {_MOST_STEPS:,}, not {self.stream!r}"
            )
        require_choice("match", self.match, MATCHES)

    @property
    def inputs(self) -> InputOptions:
        """What the user has said of the model's inputs."""
        return self.float16 or InputOptions()


@dataclass(frozen=True)
class Rewritten:
    layers: list[LayerOutcome]  # What became of each transposed convolution.
    float16: Float16Outcome | None


def rewrite(
    model: OnnxModel, request: Request, progress: Progress = quietly, before_running: Callable[[], None] = lambda: None
) -> Rewritten:
    """Rewrite `model` in place. `before_running` may raise if the passes have left it unfit to run."""
    if request.stream and request.float16:  # Values are measured on whole recordings.
        offline = rewrite(model, replace(request, stream=None, strategy="explicit"), progress, before_running)
        streaming = rewrite(model, replace(request, goal=Goal.FIX_AND_FOLD, float16=None, match="ort"))
        return replace(streaming, float16=offline.float16)
    proto = model.proto
    validate(proto)
    record = read_record(proto)
    earlier = (record or ServingRecord()).target
    digest = _digest(model) if record and not request.target else None
    if state.defaults(proto):
        state.store_first_values(proto, state.first_values(model))
    record_normalizations(proto, request.normalize)

    is_too_old = standard_opset(proto) < _OLDEST_OPSET and request.goal is Goal.FIX_AND_FOLD and not request.stream
    target = request.target or earlier
    lowering = Lowering(
        Goal.FIX if is_too_old else request.goal,
        request.match,
        target=target,
        strategy=request.strategy,
        stream=request.stream and int(request.stream),
        is_for_float16=request.float16 is not None,
        adds_centring=request.goal is Goal.CONVERT or earlier.has(Feature.GPU_ONLY) > target.has(Feature.GPU_ONLY),
    )
    editor = ModelEditor(model)
    stages.run_stage(editor, stages.REOPEN, Job(lowering.goal))
    layers = _run_rounds(editor, lowering)
    before_running()
    float16 = None
    if request.float16 is not None:
        progress("Measuring for float16")
        float16 = to_float16(editor, request.float16, must_measure=request.verify)
    stages.run_stage(editor, stages.FINISH, lowering)
    # The options that `bench` has recorded hold only for the graph that it timed.
    if request.target or (digest and digest != _digest(model)):
        record_target(editor.root, target)
    return Rewritten(layers, float16)


def _run_rounds(editor: ModelEditor, asked: Lowering) -> list[LayerOutcome]:
    """A later pass can make work for an earlier one, and a second `fix --fold` must find none."""
    layers: list[LayerOutcome] = []
    for number in range(_MOST_ROUNDS if asked.goal is Goal.FIX_AND_FOLD else 1):
        job = Job(asked.goal, asked.match)
        was_edited = stages.run_stage(editor, [*stages.CANONICALIZE, *stages.OPTIMISE], job)
        lowering = replace(replace(asked, adds_centring=False, stream=None) if number else asked, **vars(job))
        was_edited |= stages.run_stage(editor, stages.LOWER, lowering)
        kernel_op.update_imports(editor.model.proto)
        if kernel_op.uses_kernel(editor.model.proto):  # Its function may be new.
            editor.reindex()
        layers = _updated(layers, lowering.outcomes) if number else lowering.outcomes
        if not was_edited:
            break
    return layers


def _updated(outcomes: list[LayerOutcome], later: list[LayerOutcome]) -> list[LayerOutcome]:
    """Describe each layer by the last round that rewrote it, with the nodes that all rounds folded into it."""
    by_layer = {(item.place, item.name): item for item in later}
    result = []
    for first in outcomes:
        second = by_layer.get((first.place, first.name), replace(first, folded_nodes=0))
        kept = first if first.was_rewritten and not second.was_rewritten else second
        result.append(replace(kept, folded_nodes=first.folded_nodes + second.folded_nodes))
    return result


def _is_count(steps: int) -> bool:
    return isinstance(steps, numbers.Integral) and not isinstance(steps, bool) and 1 <= steps <= _MOST_STEPS


def _digest(model: OnnxModel) -> bytes:
    digest = hashlib.sha256()
    for part in (*model.proto.graph.node, *model.proto.graph.initializer):  # The whole may pass protobuf's limit.
        digest.update(part.SerializeToString(deterministic=True))
    return digest.digest()
