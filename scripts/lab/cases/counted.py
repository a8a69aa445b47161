"""The networks whose GPU work is counted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.networks import NETWORKS
from tf2onnx_ctpad import convert

SHAPES = {name: shape for name, (_, shape) in (*DECODERS.items(), *NETWORKS.items())}


def source(name: str) -> Any:
    return keras_decoder(name) if name in DECODERS else NETWORKS[name][0](16)


def write(folder: Path, target: str) -> None:
    folder.mkdir(exist_ok=True)
    for name in SHAPES:
        convert.from_keras(source(name), target=target, output_path=folder / f"{name}.onnx", verify=False)
