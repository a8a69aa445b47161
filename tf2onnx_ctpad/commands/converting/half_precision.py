"""`--float16`: measuring which values must stay float32, and computing the rest in float16."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto, numpy_helper

from tf2onnx_ctpad.commands.converting.verification import MOST_WEIGHT_BYTES
from tf2onnx_ctpad.errors import CtpadError, printable, warn, warn_no_effect
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.build import MakeTensor
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import all_tensors, copied
from tf2onnx_ctpad.graph.scope import ReadExternal
from tf2onnx_ctpad.measuring.float16_limits import measure_vetoes
from tf2onnx_ctpad.measuring.inputs import Data, InputOptions
from tf2onnx_ctpad.passes import float16
from tf2onnx_ctpad.runtime.float16 import has_float16_convolution


@dataclass(frozen=True)
class Float16Outcome:
    float16_nodes: int
    kept: Sequence[float16.KeptNode]
    measured_on: str | None

    def lines(self) -> list[str]:
        measured = f", as measured on {self.measured_on}" if self.measured_on else ""
        kept = defaultdict(list)
        for node in self.kept:
            kept[node.reason].append(f"{node.name} ({node.op})")
        reasons = [f"  float32, since {reason}: {', '.join(names)}" for reason, names in kept.items()]
        return [f"{self.float16_nodes} node(s) compute in float16{measured}.", *reasons]


def float16_inputs(float16: bool, data: Data | None) -> InputOptions | None:
    if data is not None and not float16:
        warn_no_effect("float16_data", "without float16=True")
    return InputOptions(data=data) if float16 else None


def to_float16(
    model: ModelProto,
    inputs: InputOptions,
    read_external: ReadExternal,
    make_tensor: MakeTensor = numpy_helper.from_array,
) -> Float16Outcome:
    """Make `model` compute in float16 wherever that is safe for `inputs`. It is rewritten in place."""
    if has_float16_convolution(model):  # Its float32 layers were left so for a reason.
        warn_no_effect("--float16", "on a model that already has float16 convolutions")
        return Float16Outcome(0, [], None)
    try:
        vetoes = measure_vetoes(_with_weights(model, read_external), inputs)
        measured_on: str | None = _description(inputs)
    except CtpadError as error:
        if inputs.data is not None or inputs != InputOptions():  # The user has said what to measure on.
            raise
        warn(f"the model's values were not measured, so float16 may overflow. Run `check` on it. The cause: {error}")
        vetoes = float16.Vetoes()
        measured_on = None
    editor = ModelEditor(model, read_external, make_tensor)
    edits = float16.compute_in_float16(editor.root, vetoes)
    editor.commit()
    if not edits.float16_nodes:
        warn_no_effect("--float16", "here: no convolution or matrix product of this model can take it")
    outcome = Float16Outcome(edits.float16_nodes, edits.kept, measured_on)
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
