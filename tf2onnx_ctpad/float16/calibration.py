"""Running a float32 model, and its float16 form, to find the values that must stay float32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from tf2onnx_ctpad.data.axes import channel_axes
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.float16 import rewrite
from tf2onnx_ctpad.ir.dependence import computed_from
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, copied, is_kind, is_op, reads
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.runtime.runnable import Feed, Runnable
from tf2onnx_ctpad.runtime.sessions import SessionSettings
from tf2onnx_ctpad.shapes.traits import PRODUCTS
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.fixed_noise import with_fixed_noise
from tf2onnx_ctpad.validate.inner_values import read_values
from tf2onnx_ctpad.validate.inputs import InputOptions
from tf2onnx_ctpad.validate.judge import Judge
from tf2onnx_ctpad.validate.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.validate.tracing import in_groups
from tf2onnx_ctpad.validate.trials import Effort, make_trials

_HEADROOM = 8  # Real inputs will give larger values than the few that we try.
_MOST_ERROR = 4e-3  # This is a share of a value's peak. One rounding makes 5e-4.
_JUMP = 4  # A node that multiplies the error by this is at fault, and not just late in the model.
_GROWTH = 1.3  # When every size doubles, a sum doubles and its root grows by 1.41.
_FEWEST_FOR_A_SPAN = 16
_EFFORT = Effort(further_sizes=0, random_runs=2)
_PLAIN = SessionSettings(uses_library=False)
_EVERY_VALUE = SessionSettings(optimise=False, uses_library=False, rounds_float16=True)
_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "CumSum", "Einsum", "Loop", "Scan")


def measure_vetoes(model: ModelProto, inputs: InputOptions) -> rewrite.Vetoes:
    """Return the values that must stay float32 for the model to pass `check` on these inputs."""
    model = with_fixed_noise(OnnxModel(model), OnnxModel(model))[0].proto  # The values keep their names.
    runnable = onnx_runnable(OnnxModel(model), _PLAIN)
    trials = make_trials(runnable, inputs, [], _EFFORT)
    feeds = [trial.feed for trial in trials]
    scope = graph_of(model)
    varying = [*feeds[0], *(name for node in computed_from(scope, scope.inputs) for name in node.output)]
    names = [name for name in varying if name and scope.dtype(name) == TensorProto.FLOAT]
    largest = max(feeds, key=lambda feed: sum(value.size for value in feed.values()))
    groups = _groups(runnable.inspector.measured_sizes(largest), names)
    peaks = _peaks(model, groups, feeds)
    out_of_range = {name: reason for name, peak in peaks.items() if (reason := _out_of_range(peak))}
    growing = _growing_with_size(model, scope, runnable, feeds[0]) & set(names)
    vetoes = rewrite.Vetoes(
        dict.fromkeys(growing, "its values grow with the input's size, and could overflow") | out_of_range
    )
    if any(trial.random_runs for trial in trials):  # The two models would get different random numbers.
        return vetoes
    evidence = Evidence.of(runnable, trials)
    while True:  # Each round leaves fewer values in float16.
        editor = ModelEditor(copied(model))
        float16_names = rewrite.compute_in_float16(editor.root, vetoes).float16_names
        editor.commit()
        further = _behind_jumps(
            scope, _errors(model, editor.model.proto, float16_names, groups, feeds, peaks), float16_names
        )
        if not further and float16_names and _drifts(editor.model, evidence):
            further = set(
                list(float16_names)[: len(float16_names) // 2 + 1]
            )  # Early errors have the most room to grow.
        if further <= vetoes.inaccurate:
            return vetoes
        vetoes.inaccurate.update(further)


def _drifts(float16_model: OnnxModel, evidence: Evidence) -> bool:
    """Return whether errors build up over many layers, with no single node at fault."""
    differences = Judge(float16_model, onnx_runnable(float16_model, _PLAIN), _PLAIN, evidence).differences()
    return any(not item.passed and item.max_error for item in differences)


def _out_of_range(peak: float) -> str | None:
    if peak * _HEADROOM > rewrite.LARGEST:
        return f"its values could overflow: they come within a factor of {_HEADROOM} of float16's largest"
    return "its values are too small for float16" if 0 < peak < rewrite.SMALLEST_PEAK else None


def _groups(sizes: Mapping[str, int], names: Sequence[str]) -> list[list[str]]:
    return list(in_groups({name: sizes.get(name, 0) for name in names}))


def _peaks(model: ModelProto, groups: Sequence[Sequence[str]], feeds: Sequence[Feed]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for group in groups:
        for values in read_values(OnnxModel(model), _EVERY_VALUE, group, feeds):
            peaks.update((name, max(peaks.get(name, 0), rewrite.peak_of(value))) for name, value in values.items())
    return peaks


def _may_sum_the_input(scope: Scope, node: NodeProto) -> bool:
    is_product = is_op(node, "MatMul", "Gemm", "Conv") and all(scope.constant(name) is None for name in node.input[:2])
    return is_product or is_op(node, *_SUMS)


def _growing_with_size(model: ModelProto, scope: Scope, runnable: Runnable, feed: Feed) -> set[str]:
    """Return the values that a sum over a dynamic axis makes larger on a longer input, which no headroom can cover.

    The input is repeated along each dynamic axis, so a sum doubles while a mean, or a sum with softmax weights, stays.
    """
    sums = [name for node in computed_from(scope, feed) if _may_sum_the_input(scope, node) for name in node.output]
    declared = {item.name: item.shape or () for item in runnable.inputs}
    repeats = {name: [1 if size or not axis else 2 for axis, size in enumerate(declared[name])] for name in feed}
    if not sums or not any(2 in counts for counts in repeats.values()):
        return set()
    suspects = [*sums, *(name for node in computed_from(scope, sums) for name in node.output)]
    repeated = {name: np.tile(value, repeats[name]) for name, value in feed.items()}
    try:
        floats = [name for name in suspects if name and scope.dtype(name) == TensorProto.FLOAT]
        groups = _groups(runnable.inspector.measured_sizes(repeated), floats)
        doubled = _peaks(model, groups, [repeated])
    except CtpadError:
        return set(suspects)
    return {name for name, peak in _peaks(model, groups, [feed]).items() if doubled[name] > _GROWTH * peak}


def _errors(
    model: ModelProto,
    float16_model: ModelProto,
    float16_names: dict[str, str],
    groups: list[list[str]],
    feeds: list[Feed],
    peaks: dict[str, float],
) -> dict[str, float]:
    """Return each value's largest error in the float16 model, as a share of its size.

    A value that this model no longer has, such as a Transpose that moved behind a Cast, is left out.
    """
    errors: dict[str, float] = {}
    outputs = {value.name for value in model.graph.output}
    for group in groups:
        original_names = {float16_names.get(name, name): name for name in group}
        float32_values = read_values(OnnxModel(model), _EVERY_VALUE, group, feeds)
        for exact, rounded in zip(
            float32_values,
            read_values(OnnxModel(float16_model), _EVERY_VALUE, list(original_names), feeds),
            strict=True,
        ):
            for float16_name, value in rounded.items():
                name = original_names[float16_name]
                if exact[name].shape == value.shape and value.size and peaks[name]:
                    errors[name] = max(
                        errors.get(name, 0), _relative_error(exact[name], value, peaks[name], name in outputs)
                    )
    return errors


def _relative_error(exact: Array, rounded: Array, peak: float, is_output: bool) -> float:
    """Return the largest error relative to `peak`, or to an output channel's range, which an offset can swamp."""
    is_finite = np.isfinite(exact)
    with np.errstate(all="ignore"):
        gaps = np.where(is_finite, np.nan_to_num(np.abs(exact - rounded), nan=np.inf, posinf=np.inf), 0)
    error = float(gaps.max()) / peak
    if is_output and exact.ndim > 1 and is_finite.all():
        for axis in channel_axes(exact.shape):
            others = tuple(other for other in range(exact.ndim) if other != axis)
            spans = np.ptp(exact, others)
            has_offset = (spans > 0) & (spans < np.abs(exact).min(others))
            if exact.size >= _FEWEST_FOR_A_SPAN * len(spans) and has_offset.any():
                error = max(error, float((gaps.max(others)[has_offset] / spans[has_offset]).max()))
    return error


def _behind_jumps(scope: Scope, errors: dict[str, float], float16_names: dict[str, str]) -> set[str]:
    """Return the float16 values at each node where the error jumps, back to the start of their float16 region."""
    pending: list[str] = []
    errors = dict(errors)
    for node in scope.nodes:
        inherited = max((errors.get(name, 0) for name in reads(node)), default=0)
        errors.update((name, inherited) for name in node.output if name not in errors)
        if any(errors.get(name, 0) > max(_MOST_ERROR, _JUMP * inherited) for name in node.output):
            pending += [*node.output, *reads(node)]
    found = set()
    while pending:
        name = pending.pop()
        producer = scope.producer(name)
        if producer is not None and name not in float16_names and is_op(producer, "Transpose"):
            pending += producer.input  # The Transpose moved behind a Cast.
        elif name in float16_names and name not in found and producer is not None:
            found.add(name)
            pending += () if is_kind(producer, *PRODUCTS) else producer.input
    return found
