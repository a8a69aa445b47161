"""Reference bundles: inputs and the reference's outputs in one `.npz`, for a machine that has no TensorFlow."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from tf2onnx_ctpad.common.files import PathLike, atomic_writer
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.measuring.alignment import pair
from tf2onnx_ctpad.measuring.arrays import load_arrays
from tf2onnx_ctpad.measuring.comparison import Tolerance
from tf2onnx_ctpad.measuring.evidence import Evidence
from tf2onnx_ctpad.measuring.inputs import conform
from tf2onnx_ctpad.measuring.trials import Trial
from tf2onnx_ctpad.runtime.runnable import OutputTraits, Runnable

FORMAT, FORMAT_VERSION = "tf2onnx-ctpad reference", 1


@dataclass(frozen=True)
class ReferenceBundle:
    engine: str
    trials: list[Trial]
    traits: Mapping[str, OutputTraits]

    def for_model(self, model: Runnable, notes: list[str]) -> ReferenceBundle:
        inputs = {item.name: item for item in model.inputs}
        optional = [name for name, item in inputs.items() if item.optional]
        feeds = pair(list(inputs), list(self.trials[0].feed), "inputs", notes, optional)
        results = pair(model.outputs, list(self.trials[0].expected), "outputs", notes)
        trials = [
            Trial(
                {name: conform(inputs[name], trial.feed[stored], "the stored input") for name, stored in feeds.items()},
                {name: trial.expected[results[name]] for name in model.outputs},
                {name: trial.random_runs[stored] for name, stored in results.items() if stored in trial.random_runs},
                {name: trial.noise[stored] for name, stored in results.items() if stored in trial.noise},
            )
            for trial in self.trials
        ]
        traits = {name: self.traits[stored] for name, stored in results.items() if stored in self.traits}
        return ReferenceBundle(self.engine, trials, traits)


def bundle_of(engine: str, evidence: Evidence, tolerance: Tolerance) -> ReferenceBundle:
    """Store how far rounding moves each float output, since a bundle cannot run again to show that."""
    trials = []
    for number, trial in enumerate(evidence.trials):
        floats = [
            name for name, value in trial.expected.items() if value.dtype.kind == "f" and name not in trial.random_runs
        ]
        noise = {name: evidence.noise(number, name, tolerance.relative(trial.expected[name])) for name in floats}
        trials.append(replace(trial, noise={name: value.astype(np.float32) for name, value in noise.items()}))
    return ReferenceBundle(engine, trials, evidence.traits)


def save_bundle(bundle: ReferenceBundle, path: PathLike) -> None:
    """Write the bundle. Arrays are keyed by position, since a tensor's name need not be a valid name in a zip."""
    first = bundle.trials[0]
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "engine": bundle.engine, "trials": len(bundle.trials)}
    manifest |= {"inputs": list(first.feed), "outputs": list(first.expected)}
    manifest["traits"] = {name: asdict(traits) for name, traits in bundle.traits.items()}
    arrays: dict[str, Any] = {"manifest": np.array(json.dumps(manifest))}
    for number, trial in enumerate(bundle.trials):
        for side, values in (("input", trial.feed), ("output", trial.expected)):
            for index, value in enumerate(values.values()):
                arrays[f"trial{number}_{side}{index}"] = value.astype(str) if value.dtype == object else value
        for index, name in enumerate(trial.expected):
            if name in trial.random_runs:
                arrays[f"trial{number}_draws{index}"] = trial.random_runs[name]
            if name in trial.noise:
                arrays[f"trial{number}_noise{index}"] = trial.noise[name]
    with atomic_writer(path) as stream:
        np.savez_compressed(stream, **arrays)


def _stored_trial(arrays: dict[str, Any], manifest: dict[str, Any], number: int) -> Trial:
    def stored(kind: str, names: list[str]) -> dict[str, Any]:
        return {name: f"trial{number}_{kind}{index}" for index, name in enumerate(names)}

    return Trial(
        {name: arrays[key] for name, key in stored("input", manifest["inputs"]).items()},
        {name: arrays[key] for name, key in stored("output", manifest["outputs"]).items()},
        {name: arrays[key] for name, key in stored("draws", manifest["outputs"]).items() if key in arrays},
        {name: arrays[key] for name, key in stored("noise", manifest["outputs"]).items() if key in arrays},
    )


def load_bundle(path: PathLike) -> ReferenceBundle:
    arrays = load_arrays(path)
    try:
        manifest = json.loads(str(arrays["manifest"]))
        if manifest["format"] != FORMAT or manifest["trials"] < 1:
            raise KeyError("format")
        version = manifest["version"]
        if version == FORMAT_VERSION:
            trials = [_stored_trial(arrays, manifest, number) for number in range(manifest["trials"])]
            known = [field.name for field in fields(OutputTraits)]
            traits = {
                name: OutputTraits(**{key: stored[key] for key in known if key in stored})
                for name, stored in manifest.get("traits", {}).items()
            }
            return ReferenceBundle(manifest["engine"], trials, traits)
    except (KeyError, TypeError, ValueError) as error:
        raise CtpadError(
            f"{path} is not a reference bundle. Make one with --save-reference; inputs alone go in --data"
        ) from error
    raise CtpadError(
        f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade tf2onnx-ctpad"
    )
