"""What a reference gives on each of the inputs to check, made or read one sample at a time."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad.validate.alignment import align, narrower_inputs, warn_of_unmatched_names
from tf2onnx_ctpad.validate.check.bundle import ReferenceBundle
from tf2onnx_ctpad.validate.check.references import Reference
from tf2onnx_ctpad.validate.evidence import Evidence
from tf2onnx_ctpad.validate.inputs import InputOptions, by_input
from tf2onnx_ctpad.validate.samples import Sample, samples_of
from tf2onnx_ctpad.validate.trials import NoUsableInput, series_on


@dataclass(frozen=True)
class ReferenceOutputs:
    engine: str
    count: int  # of files
    series: Iterator[Evidence]  # The trials in each are calls in a row, from the model's first state.
    passed_over: list[str]


def reference_outputs(
    reference: Reference,
    loaded: OnnxModel,
    model: Runnable,
    inputs: InputOptions,
    as_nchw: Sequence[str],
    notes: list[str],
) -> ReferenceOutputs:
    truth = reference.truth
    if isinstance(truth, ReferenceBundle):
        if inputs.data is not None or inputs != InputOptions():
            raise CtpadError("a reference bundle brings its own inputs: drop --data, --shape, --range and the like")
        return ReferenceOutputs(truth.engine, len(set(truth.files)), truth.for_model(model, notes), truth.passed_over)
    as_nchw = [reference.renames.get(name, name) for name in as_nchw]
    warn_of_unmatched_names(as_nchw, _io_names(model), _io_names(truth))
    aligned = align(truth, model.inputs, model.outputs, as_nchw, notes).as_reference_for(model)
    inputs = inputs.as_recorded_in(loaded.proto)
    limits = []
    for item in narrower_inputs(model.inputs, aligned.inputs):
        limits.append(f"the reference takes only {item.describe()}")
        if inputs.data is None and item.name not in by_input(inputs.shapes, aligned.inputs, "--shape"):
            shape = shlex.quote(f"{item.name}={','.join(str(size or 1) for size in item.shape or ())}")
            raise CtpadError(
                f"{limits[-1]}, so the model's other sizes cannot be tested. Check against a source that takes them, "
                f"with the flags that it was converted with, or give --shape {shape} to test that size alone"
            )
    notes += limits
    samples = samples_of(inputs, aligned.inputs)
    are_calls = aligned.is_stateful and not samples[0].is_found
    groups = [samples] if are_calls else [[sample] for sample in samples]
    return ReferenceOutputs(truth.engine, len(samples), _evidence(aligned, groups, notes, limits), inputs.passed_over())


def _io_names(runnable: Runnable) -> list[str]:
    return [*(item.name for item in runnable.inputs), *runnable.outputs]


def _evidence(
    reference: Runnable, groups: list[list[Sample]], notes: list[str], limits: list[str]
) -> Iterator[Evidence]:
    """Yield the evidence on each group. Then `notes` gets one note for all those that differ only in figures."""
    first: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for group in groups:
        own: list[str] = []
        try:
            yield from map(partial(Evidence.of, reference), series_on(reference, group, own))
        except CtpadError as error:
            name = group[0].name
            message = error.reason if name and isinstance(error, NoUsableInput) else str(error)
            if name and len(groups) > 1 and name not in message:
                message = f"{name}: {message}"
            raise CtpadError("; ".join([message, *limits])) from error
        for note in own:
            key = note if len(groups) == 1 else re.sub(r"^.* (?=for .*: )|-?\d[\d.e+-]*", "", note)
            first.setdefault(key, note)
            counts[key] += 1
    notes += [
        f"{note}; likewise for {counts[key] - 1} more" if counts[key] > 1 else note for key, note in first.items()
    ]
