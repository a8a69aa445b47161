"""The record in a streaming model's metadata of how to feed it. docs/serving.md has the protocol."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from onnx import ModelProto

from tf2onnx_ctpad.ir.metadata import UnreadableEntry, read_entry, write_entry

KEY = "tf2onnx_ctpad.stream"
STEPS = "stream.steps"  # This input says how many of a call's steps are real.
KEEP = "stream.keep"  # This output has, for each of the others, where its real elements begin and end.
_VERSION = 1


@dataclass(frozen=True)
class StreamOutput:
    name: str
    axis: int
    steps: int  # its elements in each call
    delay: int  # So many of them come before the first real one.


@dataclass(frozen=True)
class StreamRecord:
    steps: int
    inputs: dict[str, int]  # the axis of time in each
    outputs: tuple[StreamOutput, ...]
    # The offline model needs a length with this remainder, so a stream ends as if zeros had been added up to that.
    multiple: int = 1
    remainder: int = 0

    def padded(self, length: int) -> int:
        return length + (self.remainder - length) % self.multiple

    @property
    def delay(self) -> float:
        """The longest delay, in steps of the input."""
        return max(output.delay * self.steps / output.steps for output in self.outputs)


def read_stream(model: ModelProto) -> StreamRecord | None:
    if (entry := read_entry(model, KEY, _VERSION)) is None:
        return None
    try:
        outputs = tuple(
            StreamOutput(own["name"], *(int(own[key]) for key in ("axis", "steps", "delay")))
            for own in entry["outputs"]
        )
        inputs = {name: int(axis) for name, axis in entry["inputs"].items()}
        record = StreamRecord(int(entry["steps"]), inputs, outputs, int(entry["multiple"]), int(entry["remainder"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UnreadableEntry(KEY) from error
    names = {value.name for value in (*model.graph.input, *model.graph.output)}
    if min(record.steps, record.multiple, len(inputs), len(outputs)) < 1 or not names >= {
        STEPS,
        KEEP,
        *inputs,
        *(own.name for own in outputs),
    }:
        raise UnreadableEntry(KEY, "it does not describe this model")
    return record


def write_stream(model: ModelProto, record: StreamRecord) -> None:
    write_entry(model, KEY, _VERSION, **asdict(record))
