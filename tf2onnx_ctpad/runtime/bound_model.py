"""Running a model through IO binding, with its state carried from call to call and, on request, as CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from tf2onnx_ctpad.errors import CtpadError, require
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.state import first_values, state_of
from tf2onnx_ctpad.runtime import availability, cuda_graphs, placing, sessions

MOST_GRAPHS = 8
Values = dict[str, Any]  # Each is a NumPy array on the host, or an OrtValue on the device.
Launch = Callable[[], Values]


class BoundModel:
    """A model run with IO binding. It uses CUDA graphs if the options ask, unless it has a `graph_problem`."""

    def __init__(
        self, loaded: OnnxModel, settings: sessions.SessionSettings, most_graphs: int = MOST_GRAPHS, binds: bool = True
    ) -> None:
        self._loaded = loaded
        self._capturing = replace(settings, captures=True)
        self._device = (
            settings.provider,
            int(settings.options.get("device_id", 0)) if settings.provider == "cuda" else 0,
        )
        self.session = sessions.open_session(loaded, settings)
        self._next_of = state_of(loaded.proto)
        self._outputs = [value.name for value in loaded.proto.graph.output]
        self._is_bindable = binds and all(
            value.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
            for value in (*loaded.proto.graph.input, *loaded.proto.graph.output)
        )
        self._first_state = first_values(loaded)
        self._state: Values = self._first_state
        self._graphs: dict[object, _Graph] = {}
        self._spare_session = None
        self.graph_problem: str | None = None
        if sessions.wants_graphs(loaded, settings):
            try:
                self._spare_session = self._open_first_graph_session()
            except CtpadError as error:
                self.graph_problem = str(error)
        self._most_graphs = most_graphs if self._spare_session else 0

    def _open_first_graph_session(self) -> Any:
        if availability.release() < (1, 23):
            raise CtpadError("onnxruntime before 1.23 does not tell which inputs and outputs it keeps on the host")
        root = graph_of(self._loaded)
        obstacles = cuda_graphs.obstacles_in_nodes(root, availability.release())
        obstacles += cuda_graphs.obstacles_on_the_host(placing.io_on_the_host(self.session), root)
        if obstacles or not self._is_bindable:
            raise CtpadError("; ".join(obstacles) or "strings and sequences cannot be bound to the GPU")
        try:
            return sessions.open_session(self._loaded, self._capturing)
        except CtpadError as error:  # The same model has just opened without graphs.
            raise CtpadError("it copies between host and GPU, and `tf2onnx-ctpad audit` says where") from error

    def reset(self) -> None:
        self._state = self._first_state

    def run(self, feed: Mapping[str, ArrayLike]) -> dict[str, Array]:
        with sessions.running():
            results = self.prepare(feed)()
            outputs = {name: _on_host(value) for name, value in results.items() if name not in self._next_of.values()}
        self._state = {name: results[output] for name, output in self._next_of.items()}
        return outputs

    def prepare(self, feed: Mapping[str, ArrayLike]) -> Launch:
        """Put `feed` and the state on the device, and return a function that runs the model on them there."""
        inputs = self._state | {name: _as_native(value) for name, value in feed.items()}
        if not self._is_bindable:
            return lambda: dict(zip(self._outputs, self.session.run(None, inputs), strict=True))
        graph = self._graph_for(inputs) if self._most_graphs else None
        return graph.prepare(inputs) if graph else bind(self.session, inputs, *self._device)

    def _graph_for(self, inputs: Values) -> _Graph | None:
        """Each graph has a session of its own. Within one session, a run at another size would replace the cuDNN plans
        and reuse the pinned buffers that an earlier graph still refers to."""
        types = {name: _type_of(value) for name, value in inputs.items()}
        key = frozenset(types.items())
        if key not in self._graphs and len(self._graphs) < self._most_graphs:
            results = bind(self.session, inputs, *self._device)()  # It shows the outputs' sizes, or refuses the inputs.
            result_types = {name: _type_of(value) for name, value in results.items()}
            if any(0 in shape for shape, _ in (*types.values(), *result_types.values())):
                return None  # An empty tensor has no address to bind.
            session = self._spare_session or sessions.open_session(self._loaded, self._capturing)
            self._spare_session = None
            self._graphs[key] = _Graph(session, types, result_types, self._device)
        return self._graphs.get(key)


TensorType = tuple[tuple[int, ...], int]  # The shape, and ONNX's number for the element type.


class _Graph:
    """A session that captures at its first run and then replays, with the buffers that it was captured on."""

    def __init__(
        self, session: Any, inputs: dict[str, TensorType], outputs: dict[str, TensorType], device: tuple[str, int]
    ) -> None:
        allocate = require("onnxruntime").OrtValue.ortvalue_from_shape_and_type
        self._session = session
        self._binding = session.io_binding()
        self._inputs = {name: allocate(shape, dtype, *device) for name, (shape, dtype) in inputs.items()}
        self._outputs = {name: allocate(shape, dtype, *device) for name, (shape, dtype) in outputs.items()}
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, buffer)
        for name, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(name, buffer)

    def prepare(self, inputs: Values) -> Launch:
        copies_on_device = availability.release() >= (1, 26)
        for name, value in inputs.items():
            self._inputs[name].update_inplace(value if copies_on_device else _on_host(value))
        self._binding.synchronize_inputs()
        return self._launch

    def _launch(self) -> Values:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return self._outputs


def bind(session: Any, inputs: Values, device: str, device_id: int = 0) -> Launch:
    """Copy `inputs` once, and return a function that runs `session` on them and leaves the outputs on the device."""
    binding = session.io_binding()
    wrap = require("onnxruntime").OrtValue.ortvalue_from_numpy  # bind_cpu_input refuses an input that has a default.
    values = {name: wrap(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.synchronize_inputs()
    names = [output.name for output in session.get_outputs()]

    def launch(kept_alive: Values) -> Values:  # On the CPU, the binding only points at the arrays.
        for name in names:
            binding.bind_output(name, device, device_id)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return dict(zip(names, binding.get_outputs(), strict=True))

    return partial(launch, values)


def _as_native(value: ArrayLike) -> Array:
    """onnxruntime takes an array's bytes as they lie, and FITS or NIfTI readers give big-endian ones."""
    array = np.asarray(value)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _type_of(value: Any) -> TensorType:
    if isinstance(value, np.ndarray):
        return value.shape, helper.np_dtype_to_tensor_dtype(value.dtype)
    return tuple(value.shape()), value.element_type()


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, require("onnxruntime").OrtValue) else value
