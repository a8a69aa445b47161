"""The cases of the GPU validation, with TensorFlow's outputs, and the bundle that carries them to a GPU machine.

Reading a bundle needs only NumPy.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lab.cases.layer_space import Array, relative_error
from tf2onnx_ctpad.common.files import atomic_writer
from tf2onnx_ctpad.errors import CtpadError

FORMAT_VERSION = 2  # Version 1 lacks the fields from `kind` on, and opens with their defaults.
SIZE_LIMIT = 12_000_000
SIZE_LIMIT_WITH_PUBLISHED_MODELS = 30_000_000
Kind = Literal["layer", "model", "published", "race", "small race"]  # The last is for a rehearsal.
Feed = dict[str, Array]


@dataclass(frozen=True)
class Case:
    name: str
    # The inputs "x" and "sizes" with TensorFlow's output "expected", or else what `calls_as_arrays` gives.
    arrays: dict[str, Array]
    models: dict[str, bytes]  # "crop", and for a race also "stock"
    limit: float | None  # on the relative error, or None where that is only measured
    all_on_gpu: bool  # false where run-time shape arithmetic or control flow rightly causes copies
    # For an engine that cannot read ONNX: the emitted nodes of each strategy, and the layer as the kernel takes it.
    steps: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # They name their operands in `arrays`.
    layer: dict[str, Any] | None = None
    kind: Kind = "layer"
    options: dict[str, str] = field(default_factory=dict)  # of the CUDA provider
    sample_step: int = 1  # Of a large output, only every so many elements are stored.
    race_shape: list[int] = field(default_factory=list)

    @property
    def calls(self) -> list[tuple[Feed, list[Array]]]:
        """The inputs and TensorFlow's outputs of each call in a row."""
        if "expected" in self.arrays:
            feed = {name: value for name, value in self.arrays.items() if name in ("x", "sizes")}
            return [(feed, [self.arrays["expected"]])]
        calls: dict[str, tuple[Feed, list[Array]]] = {}
        for key, value in self.arrays.items():
            number, side, name = key.split(" ", 2)
            feed, outputs = calls.setdefault(number, ({}, []))
            if side == "input":
                feed[name] = value
            else:
                outputs.append(value)
        return list(calls.values())

    def error(self, actual: Array, expected: Array, of_shape_only: bool = False) -> float:
        """Return the relative error, which is infinite if the shapes differ."""
        sampled = actual.ravel()[:: self.sample_step] if self.sample_step > 1 else actual
        if of_shape_only:
            return 0.0 if sampled.shape == expected.shape else float("inf")
        return relative_error(sampled, expected.astype(np.float64))


def calls_as_arrays(feeds: Sequence[Feed], outputs: Sequence[Sequence[Array]]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for number, (feed, results) in enumerate(zip(feeds, outputs, strict=True)):
        arrays |= {f"{number} input {name}": value for name, value in feed.items()}
        arrays |= {f"{number} output {index}": np.asarray(value) for index, value in enumerate(results)}
    return arrays


def save(cases: list[Case], path: Path, size_limit: int = SIZE_LIMIT) -> None:
    manifest = []
    with atomic_writer(path) as stream:
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for index, case in enumerate(cases):
                arrays = io.BytesIO()
                np.savez(arrays, **dict[str, Any](case.arrays))
                archive.writestr(f"{index}/arrays.npz", arrays.getvalue())
                for name, content in case.models.items():
                    archive.writestr(f"{index}/{name}.onnx", content)
                manifest.append({**vars(case), "arrays": None, "models": list(case.models)})
            archive.writestr("manifest.json", json.dumps({"version": FORMAT_VERSION, "cases": manifest}))
        if stream.tell() > size_limit:
            raise CtpadError(f"the bundle would take {stream.tell()} bytes, over its limit of {size_limit}")


def load(path: Path) -> list[Case]:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["version"] > FORMAT_VERSION:
                raise CtpadError(
                    f"{path} has format version {manifest['version']}, and this checkout reads up to {FORMAT_VERSION}"
                )
            for index, item in enumerate(manifest["cases"]):
                item["arrays"] = dict(np.load(io.BytesIO(archive.read(f"{index}/arrays.npz"))))
                item["models"] = {name: archive.read(f"{index}/{name}.onnx") for name in item["models"]}
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise CtpadError(f"cannot read {path} ({error}). Make it with: scripts/gpu_check pack") from error
    return [Case(**item) for item in manifest["cases"]]
