"""The jobs of the GPU check, with the most important first. Each imports and starts its engine only in the worker."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Iterable
from typing import Any

from lab.gpu.gpu_cases import Case, Kind
from lab.gpu.gpu_report import Entry, Mode
from lab.gpu.supervisor import Job, Unavailable

_ENGINES = {"onnxruntime": ("onnx", "onnxruntime"), "torch": ("torch",)}  # with the modules that each needs
_FIRST_RACES = 2
_FIRST_LAYERS = 20
_SECONDS_WITH_A_BUILD = 300  # for a job that may have to wait for nvcc


def plan(cases: list[Case], mode: Mode, runs: int) -> list[Job]:
    def job(name: str, engine: str, function: str, *arguments: Any) -> Job:
        run = functools.partial(_run, engine, function, mode, *arguments)
        return Job(name, engine, run, _SECONDS_WITH_A_BUILD) if function != "check_model" else Job(name, engine, run)

    def of_kind(kind: Kind) -> list[Case]:
        return [case for case in cases if case.kind == kind]

    models, published = (
        [job(case.name, "onnxruntime", "check_model", case) for case in of_kind(kind)]
        for kind in ("model", "published")
    )
    races = [
        job(f"race of {case.name} in {dtype}", "onnxruntime", "race", case, dtype, runs)
        for case in of_kind("small race" if mode is Mode.REHEARSAL else "race")
        for dtype in ("float32", "float16")
    ]
    layers = [job(case.name, "onnxruntime", "check_layer", case) for case in of_kind("layer")]
    return [
        job("onnxruntime", "onnxruntime", "describe"),
        *models,
        *races[:_FIRST_RACES],
        *published,
        *layers[:_FIRST_LAYERS],
        job("PyTorch", "torch", "describe"),
        job("the kernel beside cuDNN", "torch", "race", runs),
        *races[_FIRST_RACES:],
        *layers[_FIRST_LAYERS:],
        *(job(f"PyTorch, {case.name}", "torch", "check_layer", case) for case in of_kind("layer")),
    ]


def _run(engine: str, function: str, mode: Mode, *arguments: Any) -> Iterable[Entry]:
    if missing := [name for name in _ENGINES[engine] if not importlib.util.find_spec(name)]:
        raise Unavailable(f"{' and '.join(missing)} is not installed")
    module = importlib.import_module(f"lab.gpu.gpu_{engine}")
    module.start(mode)
    entries: Iterable[Entry] = getattr(module, function)(mode, *arguments)
    return entries
