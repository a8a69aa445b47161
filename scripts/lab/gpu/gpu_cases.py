"""The cases of the GPU validation, with TensorFlow's outputs, and the bundle that carries them to a GPU machine.

Reading a bundle needs only NumPy.
"""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lab.cases.layer_space import Array
from tf2onnx_ctpad.common.files import atomic_writer
from tf2onnx_ctpad.errors import CtpadError

FORMAT_VERSION = 1
SIZE_LIMIT = 30_000_000


@dataclass(frozen=True)
class Case:
    name: str
    arrays: dict[str, Array]  # the inputs by name, TensorFlow's output as "expected", and what `steps` refer to
    models: dict[str, bytes]  # "crop", and for a network also "stock"
    limit: float  # on the relative error
    all_on_gpu: bool  # false where run-time shape arithmetic or control flow rightly stays on the host
    # For an engine that cannot read ONNX: the emitted nodes of each strategy, and the layer as the kernel takes it.
    steps: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    layer: dict[str, Any] | None = None

    @property
    def feed(self) -> dict[str, Array]:
        return {name: self.arrays[name] for name in ("x", "sizes") if name in self.arrays}


def save(cases: list[Case], path: Path) -> None:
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
        if stream.tell() > SIZE_LIMIT:
            raise CtpadError(f"the bundle would take {stream.tell()} bytes, over its limit of {SIZE_LIMIT}")


def load(path: Path) -> list[Case]:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["version"] != FORMAT_VERSION:
                raise CtpadError(
                    f"{path} has format version {manifest['version']}, and this checkout reads {FORMAT_VERSION}"
                )
            for index, item in enumerate(manifest["cases"]):
                item["arrays"] = dict(np.load(io.BytesIO(archive.read(f"{index}/arrays.npz"))))
                item["models"] = {name: archive.read(f"{index}/{name}.onnx") for name in item["models"]}
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise CtpadError(f"cannot read {path} ({error}). Make it with: scripts/gpu_check pack") from error
    return [Case(**item) for item in manifest["cases"]]
