"""Converting the Keras catalogue and the decoders, in float32 and float16, into a folder for `host_code`.

python -m lab.gpu.host_code_models FOLDER
"""

from __future__ import annotations

import logging
import multiprocessing
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from lab.cases import keras_catalogue
from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.layer_space import Array
from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad import CtpadError, convert, fix


def store(folder: Path, name: str, model: onnx.ModelProto, x: Array, y: Any) -> None:
    onnx.save(model, folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", x=x, y=y)


def _store_both_types(folder: Path, name: str, source: Any, shape: list[int]) -> None:
    x = random_array(shape)
    model = convert.from_keras(source, verify=False)[0]
    for dtype, variant in (
        ("float32", model),
        ("float16", fix(model, float16=True, float16_range=(-1, 1), verify=False)),
    ):
        store(folder, f"{name} in {dtype}", variant, x, source(x, training=False))


def _store(folder: Path, name: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if name in DECODERS:
        _, *sizes, channels = DECODERS[name][1]
        _store_both_types(folder, name, keras_decoder(name), [2, *(16 for _ in sizes), channels])
        return
    for is_fixed in (
        (True,) if name.startswith("ConvLSTM") else (True, False)
    ):  # Keras builds those at fixed sizes only.
        try:
            _store_both_types(
                folder, f"{name} {'fixed' if is_fixed else 'any size'}", *keras_catalogue.build(name, is_fixed)
            )
        except CtpadError:
            if not keras_catalogue.is_refused(name, is_fixed):
                raise


def main(folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(_store, [(Path(folder), name) for name in (*DECODERS, *keras_catalogue.names())], chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
