"""The record in a model's metadata of its target, and of the provider options to serve it with.

It has `target` and `options`, where only the three that `bench` races may stand. One that cannot be read is ignored
with a warning.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import ModelProto

from tf2onnx_ctpad.common.options import (
    CHANNELS_LAST,
    CUDA_GRAPH,
    FUSED_BIAS,
    Options,
    describe,
    spoils_later_runs,
    without,
)
from tf2onnx_ctpad.errors import warn
from tf2onnx_ctpad.ir.metadata import UnreadableEntry, read_entry, write_entry
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.lower.channels_last import why_it_adds_work
from tf2onnx_ctpad.passes.lower.tensorrt import refusals
from tf2onnx_ctpad.targets import CUDA, TARGETS, TENSORRT, Feature, Target

KEY = "tf2onnx_ctpad.serving"
_VERSION = 1
# A file may ask for these alone. Other options of the provider take addresses, or change a result's accuracy.
RECORDABLE = (CHANNELS_LAST, FUSED_BIAS, CUDA_GRAPH)


@dataclass(frozen=True)
class ServingRecord:
    target: Target = CUDA
    options: Options = field(default_factory=dict)

    def describe(self) -> str:
        if not self.target.has(Feature.CUDA):
            return f"Target: {self.target.name}."
        options = f"the provider options {describe(self.options)}" if self.options else "onnxruntime's default options"
        return f"Target: {self.target.name}. Serve it with {options}."


def read_record(model: ModelProto) -> ServingRecord | None:
    """Return the model's record. One that cannot be read gets a warning, since a model is right under any options."""
    try:
        entry = read_entry(model, KEY, _VERSION)
        if entry is None:
            return None
        name, options = entry.get("target"), entry.get("options")
        if name not in list(TARGETS) or not isinstance(options, dict):
            raise UnreadableEntry(KEY)
        if refused := [item for item, value in options.items() if item not in RECORDABLE or value not in ("0", "1")]:
            raise UnreadableEntry(KEY, f"a file cannot set {refused[0]}={options[refused[0]]}")
    except UnreadableEntry as error:
        warn(f"{error}. It is ignored")
        return None
    if spoils_later_runs(options):  # `bench` could record that up to release 0.3.0.
        options = without(options, FUSED_BIAS)
    return ServingRecord(TARGETS[name], options)


def recorded(model: ModelProto) -> ServingRecord:
    return read_record(model) or ServingRecord()


def write_record(model: ModelProto, record: ServingRecord) -> None:
    write_entry(model, KEY, _VERSION, target=record.target.name, options=dict(record.options))


def record_target(root: Scope, target: Target) -> None:
    """Record `target` in a model that was rewritten for it, and warn of what that could not achieve."""
    options = target.options
    if Feature.CHANNELS_LAST in target.features and (reason := why_it_adds_work(root)):
        warn(
            f"{describe(options)} would add work to this network, since {reason}. The file records the default options"
        )
        options = {}
    if target is TENSORRT:
        for refusal in refusals(root):
            warn(f"{refusal.node!r}: {refusal.message}. To fix it: {refusal.remedy or 'leave out --strategy'}")
    write_record(root.index.model.proto, ServingRecord(target, options))
