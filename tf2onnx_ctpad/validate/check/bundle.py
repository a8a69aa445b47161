"""Reference bundles: inputs and the reference's outputs in one `.npz`, for a machine that has no TensorFlow.

The JSON array `manifest` stands beside `trial{N}_input{I}`, `trial{N}_output{I}`, for a random output
`trial{N}_draws{I}`, and optionally `trial{N}_noise{I}`. Its `series` counts the calls in a row that start from the
first state, `files` names each trial, and `traits` has what each output's ops showed.
"""

from __future__ import annotations

import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tf2onnx_ctpad.common.files import PathLike, atomic_writer
from tf2onnx_ctpad.data.arrays import open_arrays
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.runtime.endings import Ending
from tf2onnx_ctpad.runtime.runnable import OutputTraits, Runnable
from tf2onnx_ctpad.validate.alignment import pair
from tf2onnx_ctpad.validate.comparison import Tolerance
from tf2onnx_ctpad.validate.evidence import Evidence, is_from_tensorflow
from tf2onnx_ctpad.validate.inputs import conform
from tf2onnx_ctpad.validate.trials import Trial

FORMAT, FORMAT_VERSION = "tf2onnx-ctpad reference", 1


@dataclass(frozen=True)
class ReferenceBundle:
    """A bundle's manifest. Its arrays are read as they are needed."""

    path: PathLike
    engine: str
    inputs: list[str]
    outputs: list[str]
    traits: Mapping[str, OutputTraits]
    series: list[int]  # The number of trials in each run of calls that starts from the first state.
    files: list[str | None]  # The name of each trial's sample.
    passed_over: list[str]

    def for_model(self, model: Runnable, notes: list[str]) -> Iterator[Evidence]:
        """Yield each series under the model's own names."""
        inputs = {item.name: item for item in model.inputs}
        optional = [name for name, item in inputs.items() if item.optional]
        feeds = pair(list(inputs), self.inputs, "inputs", notes, optional)
        results = pair(model.outputs, self.outputs, "outputs", notes)
        traits = {name: self.traits[stored] for name, stored in results.items() if stored in self.traits}

        def trial(number: int) -> Trial:
            def stored(kind: str, pairs: dict[str, str], order: list[str]) -> dict[str, Array]:
                keys = {name: _key(number, kind, order.index(own)) for name, own in pairs.items()}
                return {name: readers[key]() for name, key in keys.items() if key in readers}

            feed = stored("input", feeds, self.inputs)
            expected, draws, noise = (stored(kind, results, self.outputs) for kind in ("output", "draws", "noise"))
            feed = {name: conform(inputs[name], value, "the stored input") for name, value in feed.items()}
            return Trial(feed, {name: expected[name] for name in model.outputs}, draws, noise, file=self.files[number])

        with open_arrays(self.path) as readers:
            for start, count in zip(itertools.accumulate([0, *self.series]), self.series, strict=False):
                trials = [trial(number) for number in range(start, start + count)]
                yield Evidence(trials, traits, is_tensorflow=is_from_tensorflow(self.engine))


def _key(number: int, kind: str, index: int) -> str:
    """Arrays are keyed by position, since a tensor's name need not be a valid name in a zip."""
    return f"trial{number}_{kind}{index}"


@contextmanager
def writing_bundle(
    path: PathLike | None, engine: str, passed_over: list[str], tolerance: Tolerance
) -> Iterator[Callable[[Evidence], None]]:
    """Yield a function that stores one more series of trials. Without a `path` it does nothing."""
    if not path:
        yield lambda evidence: None
        return
    manifest: dict[str, Any] = {"format": FORMAT, "version": FORMAT_VERSION, "engine": engine, "trials": 0}
    manifest |= {"series": [], "files": [], "passed_over": passed_over}

    def write(key: str, value: Array) -> None:
        value = np.asarray(value.astype(str) if value.dtype == object else value, order="C")
        with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:  # np.save would hold three copies of 16 MB.
            np.lib.format.write_array_header_1_0(entry, np.lib.format.header_data_from_array_1_0(value))
            for start in range(0, value.size, 1 << 16):
                entry.write(value.flat[start : start + (1 << 16)].tobytes())

    def store(evidence: Evidence) -> None:
        first = evidence.trials[0]
        inputs, outputs = (
            manifest.setdefault("inputs", list(first.feed)),
            manifest.setdefault("outputs", list(first.expected)),
        )
        for number, trial in enumerate(evidence.trials):
            noise = _noise(evidence, number, tolerance)
            kinds = {"input": trial.feed, "output": trial.expected, "draws": trial.random_runs, "noise": noise}
            for kind, values in kinds.items():
                names = inputs if kind == "input" else outputs
                names += [name for name in values if name not in names]  # Not every trial feeds an optional input.
                for name, value in values.items():
                    write(_key(manifest["trials"] + number, kind, names.index(name)), np.asarray(value))
        manifest["trials"] += len(evidence.trials)
        manifest["series"].append(len(evidence.trials))
        manifest["files"] += [trial.file for trial in evidence.trials]
        manifest["traits"] = {name: asdict(traits) for name, traits in evidence.traits.items()}

    with atomic_writer(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        yield store
        write("manifest", np.array(json.dumps(manifest)))


def _noise(evidence: Evidence, number: int, tolerance: Tolerance) -> dict[str, Array]:
    """Return how far rounding moves each float output, since a bundle cannot run again to show that."""
    trial = evidence.trials[number]
    return {
        name: evidence.noise(number, name, tolerance.relative(value)).astype(np.float32, copy=False)
        for name, value in trial.expected.items()
        if value.dtype.kind == "f" and name not in trial.random_runs
    }


def load_bundle(path: PathLike) -> ReferenceBundle:
    try:
        with open_arrays(path) as readers:
            manifest = json.loads(str(readers["manifest"]()))
        if manifest["format"] != FORMAT or manifest["trials"] < 1:
            raise KeyError("format")
        version = manifest["version"]
        if version == FORMAT_VERSION:
            return _described(path, manifest, readers.keys())
    except CtpadError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise CtpadError(
            f"{path} is not a reference bundle. Make one with --save-reference; inputs alone go in --data"
        ) from error
    raise CtpadError(
        f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade tf2onnx-ctpad"
    )


def _described(path: PathLike, manifest: dict[str, Any], keys: Set[str]) -> ReferenceBundle:
    count, inputs, outputs = manifest["trials"], manifest["inputs"], manifest["outputs"]
    series, files = manifest.get("series", [count]), manifest.get("files") or [None] * count
    is_whole = all(_key(number, "output", index) in keys for number in range(count) for index in range(len(outputs)))
    if not is_whole or sum(series) != count or min(series) < 1 or len(files) != count:
        raise KeyError("trials")
    traits = {name: _traits(stored) for name, stored in manifest.get("traits", {}).items()}
    files = files if "passed_over" in manifest else _without_folders(files)
    return ReferenceBundle(
        path, manifest["engine"], inputs, outputs, traits, series, files, manifest.get("passed_over", [])
    )


def _traits(stored: dict[str, Any]) -> OutputTraits:
    """Up to release 0.3.0, a bundle says only whether a Sigmoid or a Softmax made an output."""
    ending = stored.get("ending") or ({"kind": "shares", "bounds": [0, 1]} if stored.get("is_saturating") else {})
    own: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in ending.items()}
    known = {field.name: stored[field.name] for field in fields(OutputTraits) if field.name in stored}
    return replace(OutputTraits(**known), ending=Ending(**own))


def _without_folders(files: list[str | None]) -> list[str | None]:
    """Up to release 0.3.0, a bundle names each file by the whole path that was given."""
    parts = [name.split(", ") if name else [] for name in files]
    outside = {part for own in parts for part in own if Path(part).is_absolute() or part.startswith("..")}
    folder = os.path.commonpath([Path(part).absolute().parent for part in outside]) if outside else ""
    return [
        ", ".join(os.path.relpath(part, folder) if part in outside else part for part in own) or None for own in parts
    ]
