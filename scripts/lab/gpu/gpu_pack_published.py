"""The GPU check's cases for published models, which are read from a folder and never committed."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lab.cases.layer_space import Array
from lab.gpu.gpu_cases import Case, calls_as_arrays
from tf2onnx_ctpad.common.options import CUDA_GRAPH
from tf2onnx_ctpad.converting import ConvertOptions, convert_source
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.load.spec import SourceFile, SourceOptions, locate
from tf2onnx_ctpad.pipeline import Request
from tf2onnx_ctpad.runtime.sessions import SessionSettings
from tf2onnx_ctpad.validate.alignment import align
from tf2onnx_ctpad.validate.onnx_runnable import onnx_runnable

_LIMIT = 1e-3
_MOST_STORED = 50_000  # elements of one output


@dataclass(frozen=True)
class Published:
    shape: tuple[int, ...]  # of the first input
    source: SourceOptions = field(default_factory=SourceOptions)
    is_quantized: bool = False


PUBLISHED = {
    "prisma/prisma-net.tflite": Published((1, 256, 256, 3)),
    "prisma/prisma_quant.tflite": Published((1, 256, 256, 3), is_quantized=True),
    "sleap/best_model.h5": Published((1, 384, 384, 1)),
    "mediapipe_selfie/selfie_segmentation.tflite": Published((1, 256, 256, 3)),
    "hifigan/hifigan_float16.tflite": Published((1, 80, 32)),
    "lyra/lyragan.tflite": Published((1, 1, 64), is_quantized=True),
    "deepbrain/graph_v2.pb": Published((1, 128, 128, 128, 1), SourceOptions(["img:0", "training:0"], ["prob:0"])),
}


def published_cases(folder: Path) -> list[Case]:
    present = [name for name in PUBLISHED if (folder / name).exists()]
    if not present:
        raise CtpadError(f"{folder} holds none of these models: {', '.join(PUBLISHED)}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [_case(name, folder / name, PUBLISHED[name]) for name in present]


def _case(name: str, path: Path, model: Published) -> Case:
    result = convert_source(SourceFile(*locate(path, None), model.source), ConvertOptions(Request(verify=False)))
    converted = result.converted.model
    ours = onnx_runnable(OnnxModel(converted), SessionSettings())
    reference = align(result.source.runnable(), ours.inputs, ours.outputs, (), [])
    first, *flags = ours.inputs
    feeds = [
        {first.name: _input(model.shape, first.dtype, seed)} | {flag.name: np.array(False) for flag in flags}
        for seed in range(8 if ours.is_stateful else 1)
    ]
    expected = reference.run_calls(feeds)
    step = max(value.size for value in expected[0]) // _MOST_STORED | 1  # An odd step visits every channel and phase.
    sampled = [[value.ravel()[::step] if step > 1 else value for value in outputs] for outputs in expected]
    return Case(
        name,
        calls_as_arrays(feeds, sampled),
        {"crop": converted.SerializeToString()},
        None if model.is_quantized else _LIMIT,  # On those, TFLite's own kernel sets differ by as much as any limit.
        all_on_gpu=not flags,
        kind="published",
        options={CUDA_GRAPH: "1"} if ours.is_stateful else {},
        sample_step=step,
    )


def _input(shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> Array:
    """An image is a textured ball in a bright shell, since noise gives a segmentation model an empty mask."""
    random = np.random.default_rng(seed)
    if len(shape) < 4:
        return random.standard_normal(shape).astype(dtype)
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, size) for size in shape[1:-1]))))[..., None]
    image = (radius < 0.5) * (0.4 + random.integers(0, 8, shape) / 80) + 0.9 * (abs(radius - 0.6) < 0.04)
    if dtype.kind == "f":
        return np.asarray(image, dtype)
    return np.asarray(image * 255 + np.iinfo(dtype).min, dtype)
