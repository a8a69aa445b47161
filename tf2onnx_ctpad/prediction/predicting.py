"""`predict` on arrays."""

from __future__ import annotations

import functools
import math
import os
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from tf2onnx_ctpad.common.options import GivenOptions
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.data import mapped
from tf2onnx_ctpad.data.arrays import ANY_INPUT
from tf2onnx_ctpad.data.axes import with_channels
from tf2onnx_ctpad.data.fitting import normalizer
from tf2onnx_ctpad.errors import CtpadError, CtpadWarning
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import Array, keep_only, reads
from tf2onnx_ctpad.ir.state import state_of
from tf2onnx_ctpad.ir.storage import ModelLike, load
from tf2onnx_ctpad.prediction.labels import Labeller, labellers
from tf2onnx_ctpad.prediction.memory import DEFAULT_MEMORY, parse_memory, room_for_a_run
from tf2onnx_ctpad.prediction.planning import Limits, Plan, Planner, Shapes
from tf2onnx_ctpad.prediction.tiles import Opened, Results, Source, lazy_tiles, run_tiles
from tf2onnx_ctpad.runtime.runnable import InputSpec, fed_inputs
from tf2onnx_ctpad.runtime.runner import Runner
from tf2onnx_ctpad.validate.inputs import InputOptions, by_input, conform, filled, parsed_normalizations, plain
from tf2onnx_ctpad.validate.onnx_outputs import output_traits
from tf2onnx_ctpad.validate.readings import ending_for, named_ending


def predict(
    model: ModelLike,
    data: Any,
    *,
    tile: int | None = None,
    memory: str | int = DEFAULT_MEMORY,
    blend: bool = False,
    labels: bool = False,
    reading: str | Mapping[str, str] | None = None,
    normalize: str | Mapping[str, str] | None = None,
    provider: str = "auto",
    threads: int | None = None,
    tf32: bool = False,
    options: GivenOptions = None,
) -> dict[str, Any]:
    """Return the outputs by name, as one whole run gives them, for data of any size.

    `data` is an array in the model's layout, or a dictionary of those by input. It only needs a shape, a dtype and
    slicing. For a Dask array the results are lazy, and `memory` is that of each task. The other arguments are the
    command's flags: see docs/predict.md.
    """
    given = data if isinstance(data, Mapping) else {ANY_INPUT: data}
    if any(isinstance(values, str | os.PathLike) for values in given.values()):
        raise CtpadError("predict takes arrays. For a file, run the command: tf2onnx-ctpad predict")
    is_lazy = any(hasattr(values, "__dask_graph__") for values in given.values())
    request = Prediction(
        tile,
        memory,
        blend,
        labels,
        {"": reading} if isinstance(reading, str) else reading or {},
        InputOptions(normalize=parsed_normalizations(normalize)),
        {"provider": provider, "threads": threads or (1 if is_lazy else None), "tf32": tf32, "options": options},
    )
    predictor = Predictor(load(model), request)
    sources = {
        name: predictor.array_source(name, own) for name, own in by_input(given, predictor.inputs, "the data").items()
    }
    job = predictor.job(sources)
    return job.lazily() if is_lazy else job.without_class_axes(job.run([sources], None, quietly), piece=0)


@dataclass(frozen=True)
class Prediction:
    tile: int | None = None
    memory: str | int = DEFAULT_MEMORY
    blend: bool = False
    labels: bool = False
    reading: Mapping[str, str] = field(default_factory=dict)
    inputs: InputOptions = field(default_factory=InputOptions)
    serving: Mapping[str, Any] = field(default_factory=dict)  # These are arguments of `Runner`.
    outputs: Sequence[str] = ()  # If given, only these are kept.

    def __post_init__(self) -> None:
        if self.tile is not None and (not isinstance(self.tile, int | np.integer) or self.tile < 1):
            raise CtpadError(f"--tile must be a whole number from 1 up, not {self.tile!r}")


class Predictor:
    """One model, for any number of inputs."""

    def __init__(self, model: OnnxModel, request: Prediction) -> None:
        self.model, self.request = model, request
        if state_of(model.proto):
            raise CtpadError("this model has state, so its calls depend on each other. Feed it through Runner")
        self._limits = Limits(
            request.tile, room_for_a_run(parse_memory(request.memory), model.weight_bytes), request.blend
        )
        with blaming_damage(model.proto):
            types = {value.name: value.type.tensor_type.elem_type for value in model.proto.graph.output}
            names = [_named(name, types, "--outputs") for name in request.outputs] or list(types)
            self.model = model = model if len(names) == len(types) else _only_for(model, names)
            root = graph_of(model)
            self.inputs = [with_channels(root, item) for item in fed_inputs(model.proto)]
            if odd := [name for name in names if not types[name]]:
                raise CtpadError(f"the output {odd[0]!r} is not a tensor")
            self.dtypes = {name: np.dtype(helper.tensor_dtype_to_np_dtype(types[name])) for name in names}
            self.endings = {name: ending_for(output_traits(root, name), self.dtypes[name]) for name in names}
        self.options = request.inputs.as_recorded_in(model.proto)
        self._planner = Planner(root, self.inputs, self.endings, self._output_shapes)
        self._plans: dict[object, Plan] = {}
        self.runner = functools.lru_cache(1)(functools.partial(open_runner, model, request.serving))

    def spec(self, name: str) -> InputSpec:
        return next(item for item in self.inputs if item.name == name)

    def array_source(self, name: str, values: Any, label: str = "the data") -> Source:
        item = self.spec(name)
        values = values if hasattr(values, "shape") and hasattr(values, "dtype") else np.asarray(values)
        if not isinstance(values, np.ndarray) and not values.shape:
            values = np.asarray(values)
        if (item.shape is not None and len(values.shape) != len(item.shape)) or 0 in values.shape:
            raise CtpadError(f"{label} has shape {list(values.shape)}, but the model expects {item.describe()}")
        if np.isnan(values.shape).any():
            raise CtpadError(f"{label} has chunks of unknown size. Call its compute_chunk_sizes() first")
        how = self.options.normalize.get(name)
        if not how and item.dtype.kind == "f" and values.dtype.kind in "iu":
            raise CtpadError(f"{label} is {values.dtype}, and the model takes floats. Say how to scale it: --normalize")
        scale = normalizer(values, how, item.dtype, label) if how else np.asarray
        convert = functools.partial(_converted, replace(item, shape=None), scale, label)
        convert(np.zeros(1, values.dtype))  # A wrong type is refused before any work.
        return Source(values, convert)

    def job(self, sources: dict[str, Source]) -> Job:
        """Plan the run. The inputs that `--value` gives are added to `sources`."""
        for name, value in by_input(self.options.values, self.inputs, "--value").items():
            item = self.spec(name)
            shape = np.shape(value) if item.shape is None else tuple(size or 1 for size in item.shape)
            sources[name] = Source(filled(item, shape, value), np.asarray)
        if missing := [item for item in self.inputs if item.name not in sources and not item.optional]:
            raise CtpadError(f"the data has nothing for the input {missing[0].describe()}")
        shapes = {name: tuple(map(int, source.values.shape)) for name, source in sources.items()}
        if (key := tuple(shapes.items())) not in self._plans:
            with blaming_damage(self.model.proto):
                self._plans[key] = self._planner.plan(shapes, self._limits)
        plan, endings = self._plans[key], dict(self.endings)
        for given, text in self.request.reading.items():
            name = _named(given, endings, "--reading")
            endings[name] = named_ending(text, endings[name], plan.tile_outputs[name])
        return Job(self, plan, sources, labellers(endings, plan.tile_outputs) if self.request.labels else {})

    def _output_shapes(self, shapes: Shapes) -> Shapes:
        feed = {name: np.ones(shape, self.spec(name).dtype) for name, shape in shapes.items()}
        return {name: own.shape for name, own in self.runner(False).run(feed).items() if name in self.endings}


@dataclass(frozen=True)
class Job:
    predictor: Predictor
    plan: Plan
    sources: Mapping[str, Source]
    labellers: Mapping[str, Labeller]

    @property
    def _in_each_tile(self) -> Mapping[str, Labeller]:
        """A blend must come before the decision."""
        return self.labellers if self.plan.is_exact else {}

    def _described(self, labelled: Mapping[str, Labeller]) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        shapes = {name: self.plan.shape(name) for name in self.predictor.dtypes}
        return {
            name: (labelled[name].shape(shape), labelled[name].dtype)
            if name in labelled
            else (shape, self.predictor.dtypes[name])
            for name, shape in shapes.items()
        }

    @property
    def outputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and the type of each result. Labels still have an axis of 1 in place of the classes."""
        return self._described(self.labellers)

    def run(self, pieces: Sequence[Mapping[str, Source]], folder: Path | None, progress: Progress) -> dict[str, Array]:
        """Run on each of `pieces`, which have one shape. The results are stacked, and large ones lie in `folder`."""
        count = math.prod(self.plan.counts)
        runner = self.predictor.runner(count * len(pieces) > 1)
        targets = {
            name: mapped.allocate((len(pieces), *shape), dtype, f"the output {name!r}", folder)
            if folder
            else np.zeros((len(pieces), *shape), dtype)
            for name, (shape, dtype) in self._described(self._in_each_tile).items()
        }
        for number, sources in enumerate(pieces):
            run_tiles(
                self.plan,
                {**self.sources, **sources},
                functools.partial(_run_tile, runner, self.plan.tile_outputs, self._in_each_tile),
                {name: target[number, ...] for name, target in targets.items()},
                lambda step, done=0, total=0, before=number * count: progress(step, before + done, count * len(pieces)),
            )
        return {name: self._labelled(name, target, folder) for name, target in targets.items()}

    def _labelled(self, name: str, values: Array, folder: Path | None) -> Array:
        labeller = self.labellers.get(name)
        if labeller and labeller.reading.kind == "labels":  # Only their values tell how many there are.
            limits = [limit for part in mapped.parts_of(values) for limit in (int(part.min()), int(part.max()))]
            labeller = replace(labeller, dtype=np.result_type(*map(np.min_scalar_type, (min(limits), max(limits)))))
        elif not labeller or name in self._in_each_tile:
            return values
        shape = (len(values), *labeller.shape(values.shape[1:]))
        labels = (
            mapped.allocate(shape, labeller.dtype, f"the output {name!r}", folder)
            if folder
            else np.zeros(shape, labeller.dtype)
        )
        for piece, target in zip(values[:, None], labels[:, None], strict=True):
            for block in mapped.cubes(piece.shape[1:], labeller.class_axis):
                target[(0, *block)] = labeller(piece[(0, *block, ...)])
                mapped.release(values)
                mapped.release(labels)
        return labels

    def without_class_axes(self, results: Mapping[str, Any], piece: int | None = None) -> dict[str, Any]:
        found = {name: values if piece is None else values[piece, ...] for name, values in results.items()}
        axes = {name: labeller.class_axis for name, labeller in self.labellers.items()}
        return {name: own if axes.get(name) is None else own.squeeze(axes[name]) for name, own in found.items()}

    def lazily(self) -> dict[str, Any]:
        model, serving = OnnxModel(self.predictor.model.embedded()), self.predictor.request.serving
        make = functools.partial(_open_for_tiles, model, serving, self.plan.tile_outputs, self._in_each_tile)
        results = lazy_tiles(
            self.plan, self.sources, Opened(uuid.uuid4().hex, make), self._described(self._in_each_tile)
        )
        for name, labeller in self.labellers.items() if not self.plan.is_exact else ():
            chunks = [(1,) if axis == labeller.class_axis else own for axis, own in enumerate(results[name].chunks)]
            results[name] = results[name].map_blocks(labeller, dtype=labeller.dtype, chunks=chunks)
        return self.without_class_axes(results)


def _only_for(model: OnnxModel, outputs: Sequence[str]) -> OnnxModel:
    """What only another output needs is no obstacle, and takes no time."""
    model, needed = model.copy(), set(outputs)
    graph = model.proto.graph
    for node in reversed(graph.node):
        needed.update(() if needed.isdisjoint(node.output) else reads(node))
    keep_only(graph.output, lambda value: value.name in outputs)
    keep_only(graph.node, lambda node: not needed.isdisjoint(node.output))
    return model


def open_runner(model: OnnxModel, serving: Mapping[str, Any], is_repeated: bool) -> Runner:
    """Tiles have one size, so on CUDA they replay one graph. The user did not ask for that, so it fails in silence."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cuda_graph has no effect|this model runs without CUDA graphs", CtpadWarning)
        return Runner(model, cuda_graph=is_repeated, **serving)


def _open_for_tiles(
    model: OnnxModel, serving: Mapping[str, Any], shapes: Shapes, labelled: Mapping[str, Labeller]
) -> Callable[[Results], Results]:
    # Dask's threads share one device, and a capture would break on another thread's work.
    return functools.partial(_run_tile, open_runner(model, serving, is_repeated=False), shapes, labelled)


def _run_tile(runner: Runner, shapes: Shapes, labelled: Mapping[str, Labeller], feed: Results) -> Results:
    results = runner.run(feed)
    for name, shape in shapes.items():
        if results[name].shape != shape:
            raise CtpadError(f"the size of the output {name!r} depends on the data's values. Run the model with Runner")
    return {name: labelled[name](results[name]) if name in labelled else results[name] for name in shapes}


def _converted(item: InputSpec, scale: Callable[[Array], Array], label: str, values: Array) -> Array:
    return conform(item, scale(values), label)


def _named(wanted: str, names: Mapping[str, object], flag: str) -> str:
    found = [name for name in names if not wanted or plain(name) == plain(wanted)]
    if len(found) != 1:
        raise CtpadError(f"{flag} must name one of the outputs: {', '.join(names)}")
    return found[0]
