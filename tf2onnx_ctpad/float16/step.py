"""`--float16`: measuring which values must stay float32, and computing the rest in float16."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto

from tf2onnx_ctpad.common.constants import MOST_WEIGHT_BYTES
from tf2onnx_ctpad.data.arrays import ANY_INPUT
from tf2onnx_ctpad.errors import CtpadError, printable, warn_no_effect
from tf2onnx_ctpad.float16 import rewrite
from tf2onnx_ctpad.float16.calibration import measure_vetoes
from tf2onnx_ctpad.float16.emulation import has_float16_convolution
from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.stream_record import read_stream
from tf2onnx_ctpad.runtime import availability
from tf2onnx_ctpad.runtime.runnable import fed_inputs
from tf2onnx_ctpad.validate.inputs import Data, InputOptions, by_input

Ranges = tuple[float, float] | Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Float16Outcome:
    float16_nodes: int
    kept: Sequence[rewrite.KeptNode]
    measured_on: str | None

    def lines(self) -> list[str]:
        measured = f", as measured on {self.measured_on}" if self.measured_on else ", by rule alone"
        kept = defaultdict(list)
        for node in self.kept:
            kept[node.reason].append(f"{node.name} ({node.op})")
        reasons = [f"  float32, since {reason}: {', '.join(names)}" for reason, names in kept.items()]
        return [f"{self.float16_nodes} node(s) compute in float16{measured}.", *reasons]


def float16_inputs(float16: bool, data: Data | None, ranges: Ranges | None) -> InputOptions | None:
    for name, value in (("float16_data", data), ("float16_range", ranges)):
        if value is not None and not float16:
            warn_no_effect(name, "without float16=True")
    named = ranges if isinstance(ranges, Mapping) else {} if ranges is None else {ANY_INPUT: ranges}
    return InputOptions(ranges=named, data=data) if float16 else None


def to_float16(editor: ModelEditor, inputs: InputOptions, must_measure: bool) -> Float16Outcome:
    """Make the model compute in float16 wherever that is safe for `inputs`."""
    model = editor.model.proto
    if has_float16_convolution(model):  # Its float32 layers were left so for a reason.
        warn_no_effect("--float16", "on a model that already has float16 convolutions")
        return Float16Outcome(0, [], None)
    if read_stream(model):
        raise CtpadError("--float16 measures whole recordings. Give it to the offline model, together with --stream")
    described, inputs = _description(inputs), _with_reaches(inputs.as_recorded_in(model))
    _require_known_values(model, inputs)
    try:
        availability.version()
        if editor.model.weight_bytes > MOST_WEIGHT_BYTES:
            raise CtpadError("it has too many weights for that")
        whole = editor.model.embedded()
    except CtpadError as error:
        if must_measure:
            raise CtpadError(
                f"--float16 must run the model to see where it would overflow, but {error}. "
                "With --no-verify it goes by its rules alone"
            ) from error
        vetoes, measured_on = rewrite.Vetoes(), None
    else:
        vetoes, measured_on = measure_vetoes(whole, inputs), described
    edits = rewrite.compute_in_float16(editor.root, vetoes)
    editor.commit()
    if not edits.float16_nodes:
        warn_no_effect("--float16", "here: no convolution or matrix product of this model can take it")
    outcome = Float16Outcome(edits.float16_nodes, edits.kept, measured_on)
    for line in outcome.lines():
        logging.getLogger("tf2onnx_ctpad").info("%s", printable(line))
    return outcome


def _with_reaches(inputs: InputOptions) -> InputOptions:
    """Without data, a normalisation tells how large an input's values get."""
    if inputs.data is not None or ANY_INPUT in inputs.ranges:
        return inputs
    reaches = {name: item.reach for name, item in inputs.normalize.items() if item.reach}
    return replace(inputs, ranges={**reaches, **inputs.ranges})


def _require_known_values(model: ModelProto, inputs: InputOptions) -> None:
    """float16 ends at 65,504, and nothing in a model says whether it is fed 0 to 1, or 16-bit pixels."""
    if inputs.data is not None or ANY_INPUT in inputs.ranges:
        return
    own = fed_inputs(model)
    known = {*by_input(inputs.ranges, own, "--range"), *by_input(inputs.values, own, "--value")}
    if unknown := [
        item.name for item in own if item.dtype.kind == "f" and not item.optional and item.name not in known
    ]:
        raise CtpadError(
            f"--float16 must know how large the values of {', '.join(map(repr, unknown))} are, or it could overflow. "
            "Give --data FILE, --range LOW,HIGH or --normalize. In Python, give float16_data= or float16_range="
        )


def _description(inputs: InputOptions) -> str:
    return "your data" if inputs.data is not None else "inputs in your range" if inputs.ranges else "generated inputs"
