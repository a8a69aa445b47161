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
from tf2onnx_ctpad.receptive_field.sizes import why_not_taken
from tf2onnx_ctpad.runtime import serving
from tf2onnx_ctpad.runtime.bound_model import MOST_GRAPHS, BoundModel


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
            self._model = BoundModel(loaded, settings, max_graphs)
        if self._model.graph_problem:
            warn(f"this model runs without CUDA graphs: {self._model.graph_problem}")

    def run(self, inputs: Mapping[str, ArrayLike] | Array) -> dict[str, Array]:
        """Return the outputs by name, without the state. A model with one input also takes a bare array."""
        if not isinstance(inputs, Mapping):
            names = [value.name for value in self._model.session.get_inputs()]
            if len(names) != 1:
                raise CtpadError(f"give the inputs by name. The model takes: {', '.join(names) or 'none'}")
            inputs = {names[0]: inputs}
        try:
            return self._model.run(inputs)
        except CtpadError as error:
            if reason := why_not_taken(graph_of(self._loaded), {name: np.shape(own) for name, own in inputs.items()}):
                raise CtpadError(f"{reason}. `predict` pads the data and cuts the result back") from error
            raise

    __call__ = run

    def reset(self) -> None:
        """Reset the model to its initial state. Captured graphs are kept."""
        self._model.reset()
