"""`--float16`: running a model to find the values that must stay float32, and then narrowing the rest."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tf2onnx_ctpad.conv_transpose.dialect import open_editor
from tf2onnx_ctpad.converting.verification import MOST_WEIGHT_BYTES
from tf2onnx_ctpad.errors import CtpadError, printable, warn, warn_no_effect
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.build import MakeTensor
from tf2onnx_ctpad.graph.dependence import computed_from
from tf2onnx_ctpad.graph.nodes import Array, all_tensors, copied, reads
from tf2onnx_ctpad.graph.scope import ReadExternal, Scope
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.measuring.comparison import Tolerance
from tf2onnx_ctpad.measuring.inputs import Data, InputOptions
from tf2onnx_ctpad.measuring.onnx_runnable import onnx_runnable
from tf2onnx_ctpad.measuring.trials import Effort, make_trials
from tf2onnx_ctpad.passes import float16
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.float16 import has_float16_convolution
from tf2onnx_ctpad.runtime.runnable import Feed

_HEADROOM = 8  # real inputs will reach further than the few that we try
_MOST_ERROR = 4e-3  # of a value's peak. One rounding makes 5e-4
_JUMP = 4  # a node that multiplies the error by this is at fault, and not just late in the model
_ROUNDS = 4
_FEWEST_FOR_A_SPAN = 16
_ELEMENTS_AT_ONCE = 1 << 27
_EFFORT = Effort(further_sizes=0, draws=2)


@dataclass(frozen=True)
class Float16Outcome:
    narrowed: int
    kept: Sequence[float16.KeptNode]
    measured_on: str | None

    def lines(self) -> list[str]:
        measured = f", as measured on {self.measured_on}" if self.measured_on else ""
        kept = defaultdict(list)
        for node in self.kept:
            kept[node.reason].append(f"{node.name} ({node.op})")
        reasons = [f"  float32, since {reason}: {', '.join(names)}" for reason, names in kept.items()]
        return [f"{self.narrowed} node(s) compute in float16{measured}.", *reasons]


def float16_inputs(float16: bool, data: Data | None) -> InputOptions | None:
    """From the keywords of the Python API."""
    if data is not None and not float16:
        warn_no_effect("float16_data", "without float16=True")
    return InputOptions(data=data) if float16 else None


def to_float16(
    model: ModelProto,
    inputs: InputOptions,
    read_external: ReadExternal,
    make_tensor: MakeTensor = numpy_helper.from_array,
) -> Float16Outcome:
    """Rewrite `model` in place."""
    if has_float16_convolution(model):  # its float32 layers were left so for a reason
        warn_no_effect("--float16", "on a model that already has float16 convolutions")
        return Float16Outcome(0, [], None)
    try:
        vetoes = _measured_vetoes(_with_weights(model, read_external), inputs)
        measured_on: str | None = _description(inputs)
    except CtpadError as error:
        if inputs.data is not None or inputs != InputOptions():  # the user has said what to measure on
            raise
        warn(f"the model's values were not measured, so float16 may overflow. Run `check` on it. The cause: {error}")
        vetoes = float16.Vetoes()
        measured_on = None
    editor = open_editor(model, read_external, make_tensor)
    narrowing = float16.narrow(editor.root, vetoes)
    editor.commit()
    if not narrowing.narrowed:
        warn_no_effect("--float16", "here: no convolution or matrix product of this model can take it")
    outcome = Float16Outcome(narrowing.narrowed, narrowing.kept, measured_on)
    for line in outcome.lines():
        logging.getLogger("tf2onnx_ctpad").info("%s", printable(line))
    return outcome


def _description(inputs: InputOptions) -> str:
    if inputs.data is not None:
        return "your data"
    return "inputs in your range" if inputs.ranges else "inputs between -1 and 1 (--data or --range gives your own)"


def _with_weights(model: ModelProto, read_external: ReadExternal) -> ModelProto:
    if sum(map(external.byte_count, all_tensors(model))) > MOST_WEIGHT_BYTES:
        raise CtpadError("it is too large")
    whole = copied(model)
    for tensor in external.external_tensors(whole):
        value = read_external(tensor)
        if value is None:
            raise CtpadError("its weights are not loaded")
        external.inline(tensor, value.tobytes())
    return whole


def _measured_vetoes(model: ModelProto, inputs: InputOptions) -> float16.Vetoes:
    runnable = onnx_runnable(OnnxFile(model), sessions.SessionSettings(uses_library=False))
    feeds = [trial.feed for trial in make_trials(runnable, inputs, [], _EFFORT)]
    scope = open_editor(model).root
    varying = [*feeds[0], *(name for node in computed_from(scope, scope.inputs) for name in node.output)]
    names = [name for name in varying if name and scope.dtype(name) == TensorProto.FLOAT]
    groups = list(_groups(scope, names))

    peaks = dict.fromkeys(names, 0.0)
    for group in groups:
        for values in _values(model, group, feeds):
            peaks.update((name, max(peaks[name], float16.peak_of(value))) for name, value in values.items())
    vetoes = float16.Vetoes({name: reason for name, peak in peaks.items() if (reason := _out_of_range(peak))})
    is_random = any(traits.is_random for traits in runnable.traits.values())
    for _ in range(0 if is_random else _ROUNDS):
        editor = open_editor(copied(model))
        halves = float16.narrow(editor.root, vetoes).halves
        editor.commit()
        errors = _errors(model, editor.model, halves, groups, feeds, peaks)
        further = _behind_jumps(scope, errors, halves)
        if not further:
            _warn_of_drift(scope, errors, halves)
            break
        vetoes.inaccurate.update(further)
    return vetoes


def _warn_of_drift(scope: Scope, errors: dict[str, float], halves: dict[str, str]) -> None:
    layers = sum(float16.starts_a_run(node) and node.output[0] in halves for node in scope.nodes)
    for name in sorted(scope.outputs) if layers else ():
        if errors.get(name, 0) > Tolerance().relative(np.zeros(0), layers):
            warn(
                f"float16 moves the output {name!r} by {errors[name]:.1%}, which may be more than `check` allows. No "
                "single node is at fault. Judge it on real inputs, with --data or --range"
            )


def _out_of_range(peak: float) -> str | None:
    if peak * _HEADROOM > float16.LARGEST:
        return f"its values could overflow: they come within a factor of {_HEADROOM} of float16's largest"
    return "its values are too small for float16" if 0 < peak < float16.SMALLEST_PEAK else None


def _groups(scope: Scope, names: list[str]) -> Iterator[list[str]]:
    """As many as fit in memory together."""
    group: list[str] = []
    total = 0
    for name in names:
        count = math.prod(size or 1 for size in scope.shape(name) or ())
        if group and total + count > _ELEMENTS_AT_ONCE:
            yield group
            group, total = [], 0
        group.append(name)
        total += count
    yield from [group] if group else []


def _values(model: ModelProto, names: list[str], feeds: list[Feed]) -> Iterator[dict[str, Array]]:
    traced = copied(model)
    del traced.graph.output[:]
    traced.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    settings = sessions.SessionSettings(optimise=False, uses_library=False, rounds_float16=True)
    session = sessions.open_session(OnnxFile(traced), settings)
    return (dict(zip(names, sessions.run(session, feed), strict=True)) for feed in feeds)


def _errors(
    model: ModelProto,
    narrowed: ModelProto,
    halves: dict[str, str],
    groups: list[list[str]],
    feeds: list[Feed],
    peaks: dict[str, float],
) -> dict[str, float]:
    """Each value's largest error in the narrowed model, as a share of its size."""
    errors = dict.fromkeys(peaks, 0.0)
    outputs = {value.name for value in model.graph.output}
    for group in groups:
        twins = [halves.get(name, name) for name in group]
        for exact, rounded in zip(_values(model, group, feeds), _values(narrowed, twins, feeds), strict=True):
            for name, twin in zip(group, twins, strict=True):
                if exact[name].shape == rounded[twin].shape and exact[name].size and peaks[name]:
                    error = _relative_error(exact[name], rounded[twin], peaks[name], name in outputs)
                    errors[name] = max(errors[name], error)
    return errors


def _relative_error(exact: Array, rounded: Array, peak: float, is_output: bool) -> float:
    """An offset can swallow all that an output's channel varies by, so that counts too."""
    is_finite = np.isfinite(exact)
    with np.errstate(all="ignore"):
        gaps = np.where(is_finite, np.nan_to_num(np.abs(exact - rounded), nan=np.inf, posinf=np.inf), 0)
    error = float(gaps.max()) / peak
    for axis in {1, exact.ndim - 1} if is_output and exact.ndim > 1 and is_finite.all() else ():
        others = tuple(other for other in range(exact.ndim) if other != axis)
        spans = np.ptp(exact, others)
        has_offset = (spans > 0) & (spans < np.abs(exact).min(others))
        if exact.size >= _FEWEST_FOR_A_SPAN * len(spans) and has_offset.any():
            error = max(error, float((gaps.max(others)[has_offset] / spans[has_offset]).max()))
    return error


def _behind_jumps(scope: Scope, errors: dict[str, float], halves: dict[str, str]) -> set[str]:
    """The float16 values at each node where the error jumps, back to the start of their run."""
    pending: list[str] = []
    for node in scope.nodes:
        inherited = max((errors.get(name, 0) for name in reads(node)), default=0)
        if any(errors.get(name, 0) > max(_MOST_ERROR, _JUMP * inherited) for name in node.output):
            pending += [*node.output, *reads(node)]
    found = set()
    while pending:
        name = pending.pop()
        producer = scope.producer(name)
        if name in halves and name not in found and producer is not None:
            found.add(name)
            pending += () if float16.starts_a_run(producer) else producer.input
    return found
