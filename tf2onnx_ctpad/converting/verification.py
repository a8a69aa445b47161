"""Trying a fresh conversion against its source, on small generated inputs."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.errors import CtpadError, summary, warn
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.nodes import STANDARD_DOMAINS, Array, all_nodes, all_tensors
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.measuring.alignment import align
from tf2onnx_ctpad.measuring.comparison import Difference, Tolerance
from tf2onnx_ctpad.measuring.diagnosis import blame_for, passes_without_optimiser
from tf2onnx_ctpad.measuring.inputs import InputOptions
from tf2onnx_ctpad.measuring.judge import Judge
from tf2onnx_ctpad.measuring.onnx_runnable import inputs_of, onnx_runnable
from tf2onnx_ctpad.measuring.trials import Effort, Trial, make_trials, overflows
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Runnable

if TYPE_CHECKING:
    from tf2onnx_ctpad.sources.opened import OpenedSource
    from tf2onnx_ctpad_handlers.driver import ConvertedModel

_CLEAR = Tolerance(share_of_range=0.01)
_EFFORT = Effort(draws=2, seconds=3)
_SETTINGS = sessions.SessionSettings("cpu", uses_library=False)
MOST_WEIGHT_BYTES = 3 << 29
_MOST_INPUT_ELEMENTS = 1 << 24
_MOST_FLIPS = 0.01  # of the elements, as what a few decisions at ties can change further on
_BEYOND_THE_RUNTIME = re.compile(
    r"NOT_IMPLEMENTED|Unsupported model IR version|under development|[Uu]nknown model file format version"
    r"|Failed to allocate|bad_alloc"
)


class Verdict(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    NOT_TRIED = enum.auto()


@dataclass(frozen=True)
class Verification:
    verdict: Verdict
    message: str


def not_tried(reason: object) -> Verification:
    return Verification(Verdict.NOT_TRIED, f"The model was not verified: {reason}.")


class _CannotTry(Exception):
    """It says why."""


def verify(
    source: OpenedSource,
    converted: ConvertedModel,
    as_nchw: list[str],
    untidied: Callable[[], OnnxFile],
    inputs: InputOptions,
) -> Verification:
    """Raise `CtpadError` if the model is invalid or fails to run. `untidied` converts again, without our passes."""
    return _too_large(converted.weight_bytes) or _verify(
        source.runnable, OnnxFile(converted.embedded()), as_nchw, untidied, inputs
    )


def verify_rewrite(original: OnnxFile, rewritten: OnnxFile, inputs: InputOptions) -> Verification:
    """The same for a float16 model, against the model that it was made from."""
    if too_large := _too_large(sum(map(external.byte_count, all_tensors(original.model)))):
        return too_large
    try:
        reference = replace(onnx_runnable(original, _SETTINGS), engine="the float32 model")
    except CtpadError as error:
        return not_tried(error)
    return _verify(lambda: reference, rewritten, [], lambda: rewritten, inputs)


def _too_large(weight_bytes: int) -> Verification | None:
    reason = f"with {weight_bytes / 1e9:.1f} GB of weights it is too large. Run `check` on it"
    is_large = weight_bytes > MOST_WEIGHT_BYTES
    return not_tried(reason) if is_large else None


def _verify(
    source: Callable[[], Runnable],
    loaded: OnnxFile,
    as_nchw: list[str],
    untidied: Callable[[], OnnxFile],
    inputs: InputOptions,
) -> Verification:
    try:
        model, settings = _opened(loaded)
        reference, trials = _tried(source, model, as_nchw, inputs)
        judge = Judge(loaded, model, settings, _CLEAR, reference.traits)
        differences = _differences(judge, trials)
    except _CannotTry as reason:
        return not_tried(reason)
    failures = [item for item in differences if not item.passed and not _is_explained(item, judge, trials)]
    if failures:
        return Verification(Verdict.DIFFERS, _accusation(failures[0], judge, reference, trials, untidied))
    return Verification(Verdict.AGREES, _agreement(differences, judge, reference))


def _opened(loaded: OnnxFile) -> tuple[Runnable, sessions.SessionSettings]:
    try:
        sessions.version()
        inputs = inputs_of(loaded.model)
    except CtpadError as error:
        raise _CannotTry(error) from error
    try:
        model, settings = onnx_runnable(loaded, _SETTINGS), _SETTINGS
    except CtpadError as error:
        model, settings = _opened_without_optimiser(loaded, error)
    for item in inputs:
        if math.prod(size or 1 for size in item.shape or ()) > _MOST_INPUT_ELEMENTS:
            raise _CannotTry(f"its input {item.describe()} is too large. Run `check` on it")
    return model, settings


def _opened_without_optimiser(loaded: OnnxFile, error: CtpadError) -> tuple[Runnable, sessions.SessionSettings]:
    known = (*STANDARD_DOMAINS, DOMAIN, "ai.onnx.ml")
    if custom := sorted(
        {f"{node.domain}::{node.op_type}" for node in all_nodes(loaded.model) if node.domain not in known}
    ):
        raise _CannotTry(f"it has the custom op {', '.join(custom)}") from error
    settings = replace(_SETTINGS, optimise=False)
    try:
        model = onnx_runnable(loaded, settings)
    except CtpadError as plain:
        _raise_for(plain, "is not valid")
    warn(f"the model loads only with onnxruntime's optimiser off. With it on, {error}")
    return model, settings


def _raise_for(error: CtpadError, fault: str) -> NoReturn:
    if _BEYOND_THE_RUNTIME.search(str(error.__cause__)):
        raise _CannotTry(
            f"onnxruntime {sessions.version()} cannot run it on the CPU ({summary(error.__cause__ or error)})"
        )
    raise CtpadError(
        f"the converted model {fault}, so it was not written (--no-verify writes it anyway): {error}"
    ) from error


def _tried(
    source: Callable[[], Runnable], model: Runnable, as_nchw: list[str], inputs: InputOptions
) -> tuple[Runnable, list[Trial]]:
    try:
        reference = source()
        if reference.is_stateful and not model.is_stateful:  # the user has been told that only the first call is right
            reference = replace(reference, is_stateful=False)
        reference = align(reference, model.inputs, model.outputs, as_nchw, [])
        trials = make_trials(reference, inputs, [], _EFFORT)
    except Exception as error:  # TensorFlow raises anything at all on a model that it cannot run
        reason = summary(error).removesuffix(". Give --shape, --value or --data")
        raise _CannotTry(f"no usable input was found, as {reason}. Run `check` with --data") from error
    usable = [
        trial for trial in trials if all(map(_is_usable, trial.expected.values())) and not overflows(reference, trial)
    ]
    if not usable or (reference.is_stateful and len(usable) < len(trials)):
        raise _CannotTry(
            "the source gives NaN, Inf, an overflow or nothing on generated inputs. Run `check` with --data"
        )
    return reference, usable


def _is_usable(value: Array) -> bool:
    return bool(value.size and (value.dtype.kind != "f" or np.isfinite(value).all()))


def _differences(judge: Judge, trials: list[Trial]) -> tuple[Difference, ...]:
    try:
        return judge.differences(trials)
    except CtpadError as error:
        _raise_for(error, "fails on an input that its source takes")


def _is_explained(failure: Difference, judge: Judge, trials: list[Trial]) -> bool:
    """Whether a right model could be this far off."""
    if failure.problem:
        return False
    traits = judge.traits(failure.output)
    if traits.is_quantized or traits.is_random:  # two runs of a draw may happen to be equal
        return True
    trial = trials[failure.trial]
    actual = judge.model.run(trial.feed)[judge.model.outputs.index(failure.output)]
    errors = np.abs(actual.astype(np.float64) - trial.expected[failure.output])
    if failure.ties and (errors > (failure.atol or 0)).mean() < _MOST_FLIPS:
        return True
    if actual.dtype.kind != "f":
        return False
    rounding = 2e-3 if traits.float16_layers else 2e-6
    return bool(errors.max() <= 4 * judge.noise(trial.feed, failure.output, actual, rounding).max())


def _agreement(differences: tuple[Difference, ...], judge: Judge, reference: Runnable) -> str:
    compared = [item for item in differences if item.max_error is not None]
    worst = max(compared, key=lambda item: (not item.passed, item.max_error or 0), default=None)
    parts = [f"the largest error is {worst.max_error:.1e}"] if worst else []
    if worst and not worst.passed:
        cause = "quantized ops" if judge.traits(worst.output).is_quantized else "rounding"
        parts[0] += f", over 1% of the range of {worst.output!r}, which {cause} can explain. Run `check` with --data"
    if random := dict.fromkeys(item.output for item in differences if item.is_random):
        parts.append(f"{', '.join(map(repr, random))} is random, so only its shape was compared")
    return f"Verified against {reference.engine}: {'; '.join(parts) or 'the outputs are equal'}."


def _accusation(
    failure: Difference, judge: Judge, reference: Runnable, trials: list[Trial], untidied: Callable[[], OnnxFile]
) -> str:
    how = failure.problem or f"an error of {failure.max_error:.3g}, where its values span {failure.value_range:.3g}"
    message = f"The model differs from {reference.engine}: output {failure.output!r} has {how}."
    if failure.problem and not failure.problem.startswith(("shape", "dtype")):
        message = f"The model differs from {reference.engine} in output {failure.output!r}: {how}."
    try:
        if passes_without_optimiser(judge, trials):
            return f"{message} It agrees with onnxruntime's optimiser off, so switch that off in your sessions."
        # Before our passes fuse them, the ops can still be told apart.
        loaded = untidied()
        plain = replace(judge, loaded=loaded, model=onnx_runnable(loaded, judge.settings))
        still_fails = not all(item.passed for item in plain.differences(trials))
        culprit = (
            None
            if failure.is_random
            else blame_for(failure, plain if still_fails else judge, reference, trials).culprit
        )
    except Exception as error:  # the verdict is in, so this costs only the explanation
        return f"{message} The ops could not be compared: {summary(error)}."
    return f"{message} The first op to diverge is {culprit.name!r} ({culprit.op_type})." if culprit else message
