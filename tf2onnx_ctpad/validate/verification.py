"""Verifying a fresh conversion or repair against its source, on small generated inputs.

The new model runs in a plain session, and an ONNX source without the optimiser. The tolerance grows only by noise that
is measured on the source: twice what its output moves by when its inputs move by their own rounding or by half a
quantizer's step, the gap between TFLite's two sets of kernels, and the elements that vary between its runs. An error
above a tenth of the output's range is never called verified.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from tf2onnx_ctpad.common.constants import DOMAIN, MOST_WEIGHT_BYTES
from tf2onnx_ctpad.errors import CtpadError, summary, warn
from tf2onnx_ctpad.ir.dependence import computed_from
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import STANDARD_DOMAINS, all_nodes
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.runnable import Runnable, fed_inputs, inputs_of
from tf2onnx_ctpad.validate.alignment import align
from tf2onnx_ctpad.validate.comparison import Difference
from tf2onnx_ctpad.validate.diagnosis import diagnose
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.exact_sigmoids import with_exact_sigmoids
from tf2onnx_ctpad.validate.fixed_noise import with_fixed_noise
from tf2onnx_ctpad.validate.inputs import InputOptions
from tf2onnx_ctpad.validate.judge import Judge
from tf2onnx_ctpad.validate.onnx_runnable import as_written, onnx_runnable
from tf2onnx_ctpad.validate.policies import CLEAR
from tf2onnx_ctpad.validate.trials import Effort, NoUsableInput, is_constant_in, make_trials
from tf2onnx_ctpad.validate.verdicts import (
    Verdict,
    Verification,
    agreement,
    disagreement,
    not_tried,
)

if TYPE_CHECKING:
    from tf2onnx_ctpad.load.opened import OpenedSource
    from tf2onnx_ctpad_handlers.converted_model import ConvertedModel

_EFFORT = Effort(seconds=3)
_SETTINGS = sessions.SessionSettings("cpu", uses_library=False)
_MOST_ELEMENTS = 1 << 26  # This limits an input or an output. A 4K picture has 25 million.
_MOST_INNER_ELEMENTS = 1 << 29  # That is 64 channels at 4K.
_BEYOND_THE_RUNTIME = re.compile(
    r"NOT_IMPLEMENTED|Unsupported model IR version|under development|[Uu]nknown model file format version"
    r"|Failed to allocate|bad_alloc"
)
_ABOUT_SHAPES = re.compile(r"(?i)shape|dimension|broadcast|channels")
Unfused = Callable[[], OnnxModel] | None


class _CannotTry(Exception):
    """Verification could not run. The message gives the reason."""


def verify(
    source: OpenedSource,
    converted: ConvertedModel,
    as_nchw: list[str],
    unfused: Unfused,
    inputs: InputOptions,
    lists_sizes: bool,
) -> Verification:
    """Verify a conversion, and raise if it is invalid or cannot run. `unfused` converts again without our passes."""
    return _too_large(converted.weight_bytes) or _verify(
        source.runnable, OnnxModel(converted.embedded()), as_nchw, unfused, inputs, lists_sizes
    )


def verify_rewrite(original: OnnxModel, label: str, rewritten: OnnxModel, inputs: InputOptions) -> Verification:
    """Verify a model that was made from the ONNX model `original`, which the verdict calls `label`."""
    if too_large := _too_large(original.weight_bytes):
        return too_large
    original, rewritten = with_fixed_noise(original, rewritten)
    try:
        _require_small_tensors(original)
        reference = replace(as_written(original), engine=label)
    except (CtpadError, _CannotTry) as error:
        return not_tried(error)
    return _verify(lambda: reference, rewritten, [], None, inputs)


def require_to_run(loaded: OnnxModel) -> None:
    """Raise if the model fails at its own fixed sizes. With an integer input, the values could be at fault."""
    try:
        _require_small_tensors(loaded)
        inputs = fed_inputs(loaded.proto)
        if _too_large(loaded.weight_bytes) or any(
            item.shape is None or None in item.shape or item.dtype.kind != "f" for item in inputs
        ):
            return
        shapes = {item: [size or 0 for size in item.shape or ()] for item in inputs if not item.optional}
        as_written(loaded).run({item.name: np.full(shape, 0.5, item.dtype) for item, shape in shapes.items()})
    except _CannotTry:
        return
    except CtpadError as error:
        if _ABOUT_SHAPES.search(str(error)) and not _BEYOND_THE_RUNTIME.search(str(error.__cause__)):
            raise CtpadError(f"the model cannot run at its own fixed size, so export it again: {error}") from error


def _too_large(weight_bytes: int) -> Verification | None:
    reason = f"with {weight_bytes / 1e9:.1f} GB of weights it is too large. Run `check` on it"
    return not_tried(reason) if weight_bytes > MOST_WEIGHT_BYTES else None


def _verify(
    source: Callable[[], Runnable],
    loaded: OnnxModel,
    as_nchw: list[str],
    unfused: Unfused,
    inputs: InputOptions,
    lists_sizes: bool = False,
) -> Verification:
    try:
        model, settings = _opened(loaded)
        reference, evidence = _evidence(source, model, as_nchw, inputs)
        judge, differences, remark = _judged(Judge(loaded, model, settings, evidence, CLEAR), reference, inputs)
    except _CannotTry as reason:
        return not_tried(reason)
    if not all(item.passed for item in differences) and (exact := with_exact_sigmoids(loaded)):
        again = replace(judge, loaded=exact, model=onnx_runnable(exact, settings)).differences()
        if all(item.passed for item in again):
            differences = again
            remark += " That is with each Sigmoid written out, since onnxruntime's own is off by 1e-7 near 0."
    if failure := next((item for item in differences if not item.passed), None):
        return disagreement(reference.engine, failure, diagnose(judge, failure, differences, unfused))
    if differences:
        if lists_sizes:
            sizes = dict.fromkeys(trial.describe() for trial in judge.evidence.trials)
            remark += f" It ran at {'; '.join(sizes)}."
        constant = [name for name in model.outputs if is_constant_in(judge.evidence.trials, name, reference)]
        return agreement(reference.engine, differences, model.outputs, constant, remark)
    if remark:
        return Verification(Verdict.INCONCLUSIVE, f"The verification is inconclusive.{remark}")
    return not_tried("the source gives NaN, Inf, an overflow or nothing on generated inputs. Run `check` with --data")


def _require_small_tensors(loaded: OnnxModel) -> None:
    try:
        availability.version()
        inputs_of(loaded.proto)
    except CtpadError as error:
        raise _CannotTry(error) from error
    root = graph_of(loaded)
    ends = [*(name for name in root.inputs if not root.is_stored(name)), *root.outputs]
    inner = [name for node in computed_from(root, root.inputs) for name in node.output]
    for names, limit in ((ends, _MOST_ELEMENTS), (inner, _MOST_INNER_ELEMENTS)):
        for name in names:
            if (count := math.prod(size or 1 for size in root.shape(name) or ())) > limit:
                raise _CannotTry(f"{name!r} is too large, with {count:,} elements. Run `check` on it")


def _opened(loaded: OnnxModel) -> tuple[Runnable, sessions.SessionSettings]:
    _require_small_tensors(
        loaded
    )  # This comes first, since onnxruntime folds what follows from fixed sizes on loading.
    try:
        return onnx_runnable(loaded, _SETTINGS), _SETTINGS
    except CtpadError as error:
        return _opened_without_optimiser(loaded, error)


def _opened_without_optimiser(loaded: OnnxModel, error: CtpadError) -> tuple[Runnable, sessions.SessionSettings]:
    known = (*STANDARD_DOMAINS, DOMAIN, "ai.onnx.ml")
    if custom := sorted(
        {f"{node.domain}::{node.op_type}" for node in all_nodes(loaded.proto) if node.domain not in known}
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
            f"onnxruntime {availability.version()} cannot run it on the CPU ({summary(error.__cause__ or error)})"
        )
    raise CtpadError(f"the new model {fault}, so it was not written (--no-verify writes it anyway): {error}") from error


def _evidence(
    source: Callable[[], Runnable], model: Runnable, as_nchw: list[str], inputs: InputOptions
) -> tuple[Runnable, Evidence]:
    try:
        reference = source()
    except Exception as error:  # Then `check` could not run it either.
        raise _CannotTry(summary(error)) from error
    try:
        if reference.is_stateful and not model.is_stateful:  # We warned that only the first call is right.
            reference = replace(reference, is_stateful=False)
        reference = align(reference, model.inputs, model.outputs, as_nchw, [])
        reference = reference.as_reference_for(model)
        return reference, Evidence.of(reference, make_trials(reference, inputs, [], _EFFORT))
    except Exception as error:  # TensorFlow raises any kind of error on a model that it cannot run.
        reason = error.reason if isinstance(error, NoUsableInput) else summary(error)
        raise _CannotTry(f"no usable input was found, as {reason}. Run `check` with --data") from error


def _judged(judge: Judge, reference: Runnable, inputs: InputOptions) -> tuple[Judge, tuple[Difference, ...], str]:
    """Return the judge that got a result, its differences, and a remark on any size at which the model failed.

    A size that we chose may be smaller than any that the user will feed, so only a larger failure refuses the model.
    """
    try:
        return judge, judge.differences(), ""
    except CtpadError as error:
        failure = error
    first = judge.evidence.trials[0]
    plain = [trial for trial in judge.evidence.trials if not trial.has_negative_integers]
    if plain and len(plain) < len(judge.evidence.trials):  # They may be indices, which few users make negative.
        with suppress(CtpadError):
            plainer = replace(judge, evidence=Evidence.of(reference, plain))
            return (
                plainer,
                plainer.differences(),
                f" On negative integers it fails, although its source runs: {failure}",
            )
    if first.has_chosen_sizes:
        remark = f" At the small sizes from {first.describe()} it fails, although its source runs: {failure}"
        try:
            larger = make_trials(reference, inputs, [], replace(_EFFORT, is_larger=True))
        except NoUsableInput:
            return judge, (), remark
        judge = replace(judge, evidence=Evidence.of(reference, larger))
        try:
            return judge, judge.differences(), remark
        except CtpadError as error:
            failure = error
    _raise_for(failure, "fails on an input that its source takes")
