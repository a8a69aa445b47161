"""The networks whose GPU work is counted. As a program, this converts them with whichever release is on the path."""

from __future__ import annotations

import sys
from pathlib import Path

from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.networks import NETWORKS
from tf2onnx_ctpad import convert

SHAPES = {name: shape for name, (_, shape) in (*DECODERS.items(), *NETWORKS.items())}


def write(folder: Path, target: str | None = None) -> None:
    folder.mkdir(exist_ok=True)
    for name in SHAPES:
        source = keras_decoder(name) if name in DECODERS else NETWORKS[name][0](16)
        convert.from_keras(source, target=target, output_path=folder / f"{name}.onnx", verify=False)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
