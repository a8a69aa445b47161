"""Reference bundles: inputs and the reference's outputs in one `.npz`, for a machine that has no TensorFlow."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf2onnx_ctpad.checking.alignment import pair
from tf2onnx_ctpad.checking.inputs import conform, load_arrays
from tf2onnx_ctpad.checking.trials import Trial
from tf2onnx_ctpad.common.files import PathLike, atomic_writer
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.runtime.runnable import Runnable

FORMAT, FORMAT_VERSION = "tf2onnx-ctpad reference", 1


@dataclass(frozen=True)
class ReferenceBundle:
    engine: str
    trials: list[Trial]

    def for_model(self, model: Runnable, notes: list[str]) -> list[Trial]:
        """The trials under `model`'s names."""
        inputs = {item.name: item for item in model.inputs}
        optional = [name for name, item in inputs.items() if item.optional]
        feeds = pair(list(inputs), list(self.trials[0].feed), "inputs", notes, optional)
        results = pair(model.outputs, list(self.trials[0].expected), "outputs", notes)
        return [
            Trial(
                {name: conform(inputs[name], trial.feed[stored], "the stored input") for name, stored in feeds.items()},
                {name: trial.expected[results[name]] for name in model.outputs},
            )
            for trial in self.trials
        ]


def save_bundle(bundle: ReferenceBundle, path: PathLike) -> None:
    """Arrays are keyed by position, since a tensor's name need not be a valid name in a zip."""
    first = bundle.trials[0]
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "engine": bundle.engine, "trials": len(bundle.trials)}
    manifest |= {"inputs": list(first.feed), "outputs": list(first.expected)}
    arrays: dict[str, Any] = {"manifest": np.array(json.dumps(manifest))}
    for number, trial in enumerate(bundle.trials):
        for side, values in (("input", trial.feed), ("output", trial.expected)):
            for index, value in enumerate(values.values()):
                arrays[f"trial{number}_{side}{index}"] = value.astype(str) if value.dtype == object else value
    with atomic_writer(path) as stream:
        np.savez_compressed(stream, **arrays)


def load_bundle(path: PathLike) -> ReferenceBundle:
    arrays = load_arrays(path)
    try:
        manifest = json.loads(str(arrays["manifest"]))
        if manifest["format"] != FORMAT or manifest["trials"] < 1:
            raise KeyError("format")
        version = manifest["version"]
        if version == FORMAT_VERSION:
            trials = [
                Trial(
                    {name: arrays[f"trial{number}_input{index}"] for index, name in enumerate(manifest["inputs"])},
                    {name: arrays[f"trial{number}_output{index}"] for index, name in enumerate(manifest["outputs"])},
                )
                for number in range(manifest["trials"])
            ]
            return ReferenceBundle(manifest["engine"], trials)
    except (KeyError, TypeError, ValueError) as error:
        raise CtpadError(
            f"{path} is not a reference bundle. Make one with --save-reference; inputs alone go in --data"
        ) from error
    raise CtpadError(
        f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade tf2onnx-ctpad"
    )
