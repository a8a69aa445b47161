"""`Runner`: calling one model many times, with its tensors on the device and its state carried along."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tf2onnx_ctpad.common.options import CUDA_GRAPH, GivenOptions
from tf2onnx_ctpad.errors import CtpadError, warn, warn_no_effect
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.storage import ModelLike, load
from tf2onnx_ctpad.ir.stream_record import STEPS, read_stream
from tf2onnx_ctpad.receptive_field.sizes import why_not_taken
from tf2onnx_ctpad.runtime import serving
from tf2onnx_ctpad.runtime.bound_model import MOST_GRAPHS, BoundModel
from tf2onnx_ctpad.runtime.streams import Stream


class Runner:
    """Calls a model many times. Each `state.NAME.next` stays on the device, and is the next call's `state.NAME`.

    `provider`, `reproducible`, `tf32`, `options` and `threads` are as in `session`. With `cuda_graph`, each of the
    first `max_graphs` input shapes is captured as a CUDA graph at its first call and replayed afterwards, and further
    shapes run without one. A model that cannot be replayed rightly gets a warning, and runs without graphs. Graphs
    are also used if `bench -o` has recorded them in the model, unless `options` has `enable_cuda_graph=0`.

    A runner serves one stream of calls, so give each thread its own. With graphs, use CUDA from one thread only.
    """

    def __init__(
        self,
        model: ModelLike | OnnxModel,
        provider: str = "auto",
        reproducible: bool = True,
        *,
        tf32: bool = False,
        options: GivenOptions = None,
        cuda_graph: bool = False,
        max_graphs: int = MOST_GRAPHS,
        threads: int | None = None,
    ) -> None:
        if max_graphs < 1:
            raise CtpadError("max_graphs must be at least 1")
        loaded = load(model)
        with blaming_damage(loaded.proto):
            loaded, settings = serving.ready_to_serve(loaded, provider, reproducible, tf32, options, threads)
            if cuda_graph and settings.provider == "cpu":
                warn_no_effect("cuda_graph", "on the CPU")
            elif cuda_graph:
                settings = replace(settings, options={**settings.options, CUDA_GRAPH: "1"})
            self._loaded = loaded
            self._model = BoundModel(loaded, settings, max_graphs, binds=settings.provider != "cpu")
            record = read_stream(loaded.proto)
            self._stream = record and Stream(self._model, loaded.proto, record)
        if self._model.graph_problem:
            warn(f"this model runs without CUDA graphs: {self._model.graph_problem}")

    def run(self, inputs: Mapping[str, ArrayLike] | Array) -> dict[str, Array]:
        """Return the outputs by name, without the state. A model with one input also takes a bare array.

        A model from `--stream` takes any number of steps, and gives the outputs that are complete by then.
        """
        if not isinstance(inputs, Mapping):
            names = [value.name for value in self._model.session.get_inputs() if value.name != STEPS]
            if len(names) != 1:
                raise CtpadError(f"give the inputs by name. The model takes: {', '.join(names) or 'none'}")
            inputs = {names[0]: inputs}
        if self._stream:
            return self._stream.push(inputs)
        try:
            return self._model.run(inputs)
        except CtpadError as error:
            if reason := why_not_taken(graph_of(self._loaded), {name: np.shape(own) for name, own in inputs.items()}):
                raise CtpadError(f"{reason}. `predict` pads the data and cuts the result back") from error
            raise

    __call__ = run

    def flush(self) -> dict[str, Array]:
        """End the recording of a model from `--stream`, and return the rest of its outputs. The next starts afresh."""
        if not self._stream:
            raise CtpadError("only a model that --stream has made holds outputs back")
        return self._stream.flush()

    def reset(self) -> None:
        """Reset the model to its initial state. Captured graphs are kept."""
        (self._stream or self._model).reset()
