"""What `check` needs from anything that computes: a TensorFlow model, an ONNX model or a stored bundle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.inference import shape_of
from tf2onnx_ctpad.ir.nodes import Array, Shape
from tf2onnx_ctpad.ir.state import state_of
from tf2onnx_ctpad.ir.stream_record import STEPS, read_stream
from tf2onnx_ctpad.runtime.endings import Ending

Feed = dict[str, Array]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    optional: bool = False
    symbols: tuple[str, ...] = ()  # The model's names for its dynamic sizes, where it has them.
    saved_shape: Shape | None = None  # What it was before `--any-size` freed it.
    channel_axis: int | None = None  # What the model's first layer takes for the channels.

    @property
    def is_flag(self) -> bool:
        """Whether this is a boolean scalar, such as `training`."""
        return self.shape == () and self.dtype == bool

    def describe(self) -> str:
        sizes = (
            "any shape" if self.shape is None else f"[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
        )
        return f"{self.name} ({self.dtype}, {sizes})"


def inputs_of(model: ModelProto) -> list[InputSpec]:
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in stored and model.ir_version < 4:
            continue
        if not value.type.tensor_type.elem_type:
            raise CtpadError(f"input {value.name!r} is not a tensor, and only tensors can be checked")
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        # Some exporters give every unknown size one name, which does not mean that they are equal.
        symbols = tuple(
            "" if dim.dim_param in ("None", "?") else dim.dim_param for dim in value.type.tensor_type.shape.dim
        )
        inputs.append(InputSpec(value.name, dtype, shape_of(value.type), value.name in stored, symbols))
    return inputs


def fed_inputs(model: ModelProto) -> list[InputSpec]:
    """Return the inputs but for the state. Those of a model from `--stream` are whole recordings."""
    state, stream = state_of(model), read_stream(model)
    inputs = [item for item in inputs_of(model) if item.name not in state and not (stream and item.name == STEPS)]
    axes = stream.inputs if stream else {}
    return [
        replace(
            item,
            shape=item.shape
            and tuple(None if at == axes.get(item.name) else size for at, size in enumerate(item.shape)),
        )
        for item in inputs
    ]


@dataclass(frozen=True)
class OutputTraits:
    """What an output is computed with, as far as that bears on comparing it."""

    is_random: bool = False
    is_quantized: bool = False
    narrows: bool = False  # Whether it has a cast to an 8- or 16-bit integer, which is undefined on overflow.
    is_from_values: bool = True  # Otherwise it follows from the inputs' sizes and from constants alone.
    float16_layers: int = 0  # Its float16 convolutions and matrix products, but at least 1 if anything is float16.
    ending: Ending = field(default_factory=Ending)

    @property
    def is_saturating(self) -> bool:
        """Whether it is made by a Sigmoid or Softmax, whose smallest values all mean 0."""
        return self.ending.kind in ("probabilities", "scores", "shares") and self.ending.bounds == (0, 1)


@dataclass(frozen=True)
class TracedValue:
    """One result of one op. Constants and shapes are not traced."""

    tensor: str
    op_name: str
    op_type: str
    reads: tuple[str, ...]  # The names of the op's input tensors.
    value: Array | None = None  # None if it has not been read, or the engine cannot show it.


@dataclass(frozen=True)
class Trace:
    values: list[TracedValue]  # They are in execution order.
    outputs: dict[str, str]  # Maps each output to its tensor.


@dataclass(frozen=True)
class Inspector:
    """The ways to look inside a model. `validate/tracing.py` uses them within limits on memory and time."""

    ops: Callable[[Feed], Trace] = lambda feed: Trace([], {})  # The tensors that depend on a feed, with no values.
    # This runs the model, and returns the number of elements of each tensor that can be read. It keeps no values.
    measured_sizes: Callable[[Feed], dict[str, int]] = lambda feed: {}
    # This returns the sizes that shape inference can tell without running, or None if the feed does not fit the model.
    inferred_sizes: Callable[[Feed], dict[str, int] | None] = lambda feed: {}
    read: Callable[[Sequence[str], Feed], dict[str, Array]] = lambda names, feed: {}

    def translated(self, outputs: Mapping[str, str], to_own: Callable[[Feed], Feed]) -> Inspector:
        def ops(feed: Feed) -> Trace:
            own = self.ops(to_own(feed))
            return Trace(own.values, {new: own.outputs[old] for new, old in outputs.items() if old in own.outputs})

        return Inspector(
            ops,
            lambda feed: self.measured_sizes(to_own(feed)),
            lambda feed: self.inferred_sizes(to_own(feed)),
            lambda names, feed: self.read(names, to_own(feed)),
        )


@dataclass(frozen=True)
class PlacedNode:
    name: str
    op: str
    provider: str


@dataclass(frozen=True)
class Runnable:
    engine: str
    inputs: Sequence[InputSpec]
    outputs: Sequence[str]
    # This returns the outputs of several calls in a row. Every such series begins from the model's initial state.
    run_calls: Callable[[Sequence[Feed]], list[list[Array]]]
    traits: Mapping[str, OutputTraits] = field(default_factory=dict)
    is_stateful: bool = False
    inspector: Inspector = field(default_factory=Inspector)
    placement: Callable[[Feed], list[PlacedNode]] = lambda feed: []
    # This returns the same model on a second set of the engine's own kernels, if it has one.
    with_other_kernels: Callable[[], Runnable | None] = lambda: None
    size_multiple: Callable[[], int] = lambda: 1  # What its spatial sizes must be a multiple of, as far as is proved.
    as_offline: Callable[[Feed], Feed] | None = None  # A stream equals its source on the input that this gives.

    def run(self, feed: Feed) -> list[Array]:
        return self.run_calls([feed])[0]

    def translated(
        self,
        inputs: Sequence[InputSpec],
        outputs: Mapping[str, str],
        to_own: Callable[[Feed], Feed],
        from_own: Callable[[str, Array], Array] = lambda name, value: value,
    ) -> Runnable:
        """Return this model with its inputs and outputs renamed. `outputs` gives our name for each new one."""

        def run_calls(feeds: Sequence[Feed]) -> list[list[Array]]:
            calls = [dict(zip(self.outputs, item, strict=True)) for item in self.run_calls(list(map(to_own, feeds)))]
            return [[from_own(name, np.asarray(call[own])) for name, own in outputs.items()] for call in calls]

        def with_other_kernels() -> Runnable | None:
            other = self.with_other_kernels()
            return other and other.translated(inputs, outputs, to_own, from_own)

        traits = {name: self.traits[own] for name, own in outputs.items() if own in self.traits}
        return Runnable(
            self.engine,
            inputs,
            list(outputs),
            run_calls,
            traits,
            self.is_stateful,
            self.inspector.translated(outputs, to_own),
            lambda feed: self.placement(to_own(feed)),
            with_other_kernels,
            as_offline=self.as_offline
            if [item.name for item in inputs] == [item.name for item in self.inputs]
            else None,
        )

    def as_reference_for(self, model: Runnable) -> Runnable:
        """Return this model, whose names are those of `model` already, so that it is tried as that one needs."""
        return replace(self, size_multiple=model.size_multiple, as_offline=model.as_offline or self.as_offline)

    def renamed(self, names: Mapping[str, str]) -> Runnable:
        own = {names.get(item.name, item.name): item.name for item in self.inputs}
        inputs = [replace(item, name=name) for name, item in zip(own, self.inputs, strict=True)]
        outputs = {names.get(name, name): name for name in self.outputs}
        return self.translated(inputs, outputs, lambda feed: {own[name]: value for name, value in feed.items()})
