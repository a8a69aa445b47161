"""`predict` from files to files."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.common.progress import Progress
from tf2onnx_ctpad.data import mapped, writing
from tf2onnx_ctpad.data.arrays import ANY_INPUT, is_numpy_file, map_arrays
from tf2onnx_ctpad.data.files import without_suffix
from tf2onnx_ctpad.data.fitting import Fitting, scaled
from tf2onnx_ctpad.data.reading import SOUND_SUFFIXES
from tf2onnx_ctpad.errors import CtpadError, warn_no_effect
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.prediction.predicting import Job, Predictor
from tf2onnx_ctpad.prediction.tiles import Source
from tf2onnx_ctpad.validate.inputs import by_input
from tf2onnx_ctpad.validate.readings import CLASS_KINDS
from tf2onnx_ctpad.validate.samples import Sample, samples_of


@dataclass(frozen=True)
class _Inputs:
    pieces: list[dict[str, Source]]  # One for each slice or frame.
    fitting: Fitting | None  # That of the first file that is no array.
    fittings: list[Fitting]


def predict_files(predictor: Predictor, output: str, sample_rate: int | None, progress: Progress) -> Iterator[str]:
    """Write each sample's results, and yield what there is to say about them."""
    samples = samples_of(predictor.options, predictor.inputs)
    is_folder = len(samples) > 1 or samples[0].is_found or output.endswith(("/", os.sep)) or Path(output).is_dir()
    if bool(writing.suffix_of(Path(output))) == is_folder and not Path(output).is_dir():
        single = f"a file that ends in {', '.join(writing.SUFFIXES)}, or a folder that ends in /"
        raise CtpadError(f"-o must be {'a folder for several inputs' if is_folder else single}, not {output}")
    paths = [_paths(predictor, sample, Path(output), is_folder) for sample in samples]
    owners: dict[Path, Sample] = {}
    for sample, path in ((sample, path) for sample, own in zip(samples, paths, strict=True) for path in own.values()):
        if owners.setdefault(path, sample) is not sample:
            raise CtpadError(f"{owners[path].name} and {sample.name} would both be written to {path}. Rename one")
    guard_outputs(
        [path for own in paths for path in own.values()], [*predictor.model.files(), *predictor.options.files()]
    )
    folder = next(item for item in Path(output, "_").absolute().parents if item.is_dir())
    for sample, own in zip(samples, paths, strict=True):
        progress(f"Reading {sample.name}")
        inputs = _read(predictor, sample, folder)
        job = predictor.job(inputs.pieces[0])
        layouts = {name: _Layout(job, name, inputs.fitting, path, sample_rate) for name, path in own.items()}
        results = job.run(inputs.pieces, folder, progress)
        yield from (fitting.note() for fitting in inputs.fittings)
        for name, layout in layouts.items():
            progress(f"Writing {layout.path}")
            layout.write(results[name], folder)
            yield f"Wrote {layout.path}, from {job.plan.describe()}{layout.remark}"


def _files(sample: Sample) -> Mapping[str, Path]:
    data: Any = sample.options.data
    return data if isinstance(data, Mapping) else {ANY_INPUT: data}


def _paths(predictor: Predictor, sample: Sample, output: Path, is_folder: bool) -> dict[str, Path]:
    """In a folder, a result has its input's name, and its format if that can hold it."""
    suffix = writing.suffix_of(output) or ""
    stem = str(output)[: -len(suffix) or None]
    if is_folder:
        first = next(iter(_files(sample).values()))
        named = [name for name in str(sample.name).split(", ") if Path(name).name == first.name]
        stem, suffix = str(output / without_suffix(named[0] if named else first.name)), writing.suffix_of(first) or ""
        if first.suffix.lower() in SOUND_SUFFIXES:
            suffix = ".wav"
        elif suffix in ("", ".png"):
            suffix = ".npy" if first.suffix.lower() == ".npz" else ".png" if predictor.request.labels else ".tif"
    else:
        suffix = output.name[-len(suffix) :]
    names = list(predictor.dtypes)
    tags = [f".{re.sub(r'[^A-Za-z0-9_-]+', '_', name)}" * (len(names) > 1) for name in names]
    return {name: Path(f"{stem}{tag}{suffix}") for name, tag in zip(names, tags, strict=True)}


def _read(predictor: Predictor, sample: Sample, folder: Path) -> _Inputs:
    options, files = predictor.options, _files(sample)
    ranges = by_input({name: own for name, own in options.ranges.items() if name}, predictor.inputs, "--range")
    arrays: dict[str, Source] = {}
    fittings: dict[str, Fitting] = {}
    for given, path in files.items():
        if is_numpy_file(path):
            found = map_arrays(path)
            if given and len(found) != 1:
                raise CtpadError(f"{path} holds {len(found)} arrays, and the input {given!r} takes one")
            named = by_input({given: next(iter(found.values()))} if given else found, predictor.inputs, path.name)
            arrays |= {name: predictor.array_source(name, values, path.name) for name, values in named.items()}
            continue
        (name,) = by_input({given: path}, predictor.inputs, "the data")
        bounds = ranges.get(name, options.ranges.get(ANY_INPUT))
        if bounds and (name in options.normalize or not (np.isfinite(bounds).all() and bounds[0] <= bounds[1])):
            raise CtpadError(f"give --normalize or --range LOW,HIGH for the files of {name!r}, and not both")
        fittings[name] = Fitting(path, predictor.spec(name), options.normalize.get(name) or bounds, folder)
    if options.ranges and not fittings:
        warn_no_effect("--range", "on an array, which is taken as it is")
    counts = {len(fitting.images) for fitting in fittings.values()}
    if len(counts - {1}) > 1:
        raise CtpadError(f"the files of {sample.name} must have the same number of slices")
    pieces = [
        arrays | {name: Source(own.view(piece), np.asarray) for name, own in fittings.items()}
        for piece in range(max(counts, default=1))
    ]
    main = max(fittings.values(), key=lambda own: len(own.images), default=None)
    return _Inputs(pieces, main, list(fittings.values()))


class _Layout:
    """How one output, in the model's layout, becomes a file. Making it raises if that cannot be."""

    def __init__(self, job: Job, name: str, fitting: Fitting | None, path: Path, sample_rate: int | None) -> None:
        self.path, self._job, self._name, self._fitting = path, job, name, fitting
        self._shape, dtype = job.outputs[name]
        cuts = [own for own in job.plan.cuts if name in own.outputs]
        self._cuts = [own for own in cuts if own.axis.role != "batch"]
        self._batch = [own.outputs[name].axis for own in cuts if own.axis.role == "batch"]
        labeller, ending = job.labellers.get(name), job.predictor.endings[name]
        self.remark = f", with {name!r} read as {labeller.reading.describe()}" if labeller else ""
        suffix = writing.suffix_of(path) or ""
        self._bounds = ending.bounds if suffix == ".png" and dtype.kind == "f" else None
        if self._bounds:
            self.remark += ", with {:g} to {:g} put onto 0 to 255".format(*self._bounds)
        own_rate = fitting.images[0].sample_rate if fitting else None
        rate = sample_rate or (own_rate and self._cuts and own_rate * self._cuts[0].outputs[name].scale) or 0
        self._rate = int(rate)
        if suffix == ".npy":
            return
        spatial = [own.outputs[name].axis for own in self._cuts]
        self._order = [*self._batch, *spatial]
        self._channels = math.prod(size for axis, size in enumerate(self._shape) if axis not in self._order)
        self._stack = (
            dict(fitting.stack)
            if fitting
            else {"Z" if len(spatial) < 3 else "T": math.prod(self._shape[axis] for axis in self._batch)}
        )
        self._stack = {letter: size for letter, size in self._stack.items() if size > 1}
        depth = fitting.images[0].depth_letter if fitting else "Z"
        self._axes = "".join(self._stack).replace("C", "") + f"{depth}YX"[max(3 - len(spatial), 0) :] + "C"
        self._channels *= self._stack.get("C", 1)
        self._is_colour = bool(fitting and fitting.images[0].is_colour and ending.kind not in CLASS_KINDS)
        if (covered := [own.total(name) / own.outputs[name].scale for own in self._cuts]) and any(
            abs(own.size - length) * own.outputs[name].scale >= 1
            for own, length in zip(self._cuts, covered, strict=True)
        ):
            sizes = (" x ".join(f"{float(size):g}" for size in own) for own in (covered, [c.size for c in self._cuts]))
            self.remark += ". It spans {}, and the input {}".format(*sizes)
        kind = np.dtype(np.uint8) if self._bounds else dtype
        if why := writing.why_unfit(suffix, self._axes if len(spatial) < 4 else "", self._channels, kind, float(rate)):
            raise CtpadError(f"cannot write {name!r} of shape {list(self._shape)} to {path}: {why}. A .npy takes any")

    def write(self, pieces: Array, folder: Path) -> None:
        if writing.suffix_of(self.path) == ".npy":
            labeller = self._job.labellers.get(self._name)
            values = pieces.squeeze(labeller.class_axis + 1) if labeller and labeller.class_axis is not None else pieces
            is_merged = len(values) == 1 or self._batch == [0]
            writing.write_array(
                self.path, values.reshape(-1, *values.shape[2:]) if is_merged and values.ndim > 1 else values
            )
            return
        values = np.moveaxis(pieces, [axis + 1 for axis in self._order], range(1, len(self._order) + 1))
        sizes = [own.total(self._name) for own in self._cuts]
        values = values.reshape(*self._stack.values(), *sizes, -1)
        if "C" in self._stack:  # Each of the input's channels was run by itself, and its results become channels.
            values = np.moveaxis(values, len(self._stack) - 1, -2)
            mapped.copy(values, joined := mapped.allocate(values.shape, values.dtype, str(self.path), folder))
            values = joined.reshape(*values.shape[:-2], -1)
        if self._bounds:
            pixels = mapped.allocate(values.shape, np.uint8, str(self.path), folder)
            for block in mapped.cubes(values.shape):
                pixels[block] = np.rint(scaled(np.nan_to_num(values[block]), self._bounds, (0, 255))).clip(0, 255)
                mapped.release(values)
            values = pixels
        is_colour = self._is_colour and self._channels == 3
        result = writing.Result(values, self._axes, sample_rate=self._rate, is_colour=is_colour)
        writing.write_media(self.path, self._placed(result, sizes))

    def _placed(self, result: writing.Result, sizes: list[int]) -> writing.Result:
        outputs = [own.outputs[self._name] for own in self._cuts]
        margins = [own.size - size / out.scale for own, size, out in zip(self._cuts, sizes, outputs, strict=True)]
        # A network is trained to lie on its input, so only a margin that it has lost or gained can shift it.
        origins = [sorted([Fraction(0), out.origin, margin])[1] for out, margin in zip(outputs, margins, strict=True)]
        has_slices = int("Z" in self._stack)
        result = replace(
            result,
            steps=(1,) * has_slices + tuple(float(1 / out.scale) for out in outputs),
            origins=(0,) * has_slices + tuple(map(float, origins)),
        )
        if not self._fitting:
            return result
        image, calibration = self._fitting.images[0], self._fitting.images[0].calibration
        depth_axis = image.depth_axis if has_slices else 0
        spacing = list(calibration.spacing)
        if has_slices and len(spacing) == 3:
            spacing.insert(0, spacing.pop(depth_axis))
        count = len(result.steps)
        spacing = spacing[:count] if image.depth_axis else [0.0, *spacing][-count:] if spacing else []
        return replace(result, calibration=replace(calibration, spacing=tuple(spacing)), depth_axis=depth_axis)
