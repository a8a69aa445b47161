"""What a model can be checked against, and the `before` row that each kind of reference brings."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from tf2onnx_ctpad.checking.bundle import ReferenceBundle, load_bundle
from tf2onnx_ctpad.checking.onnx_runnable import inputs_of, onnx_runnable
from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.errors import require
from tf2onnx_ctpad.graph.nodes import standard_opset
from tf2onnx_ctpad.graph.storage import OnnxFile, load
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.runtime.runnable import Runnable
from tf2onnx_ctpad.sources.spec import SourceSpec, locate

if TYPE_CHECKING:
    from tf2onnx_ctpad.sources.opened import OpenedSource


@dataclass(frozen=True)
class BeforeModel:
    label: str
    make: Callable[[], OnnxFile]


@dataclass(frozen=True)
class Reference:
    truth: Runnable | ReferenceBundle
    before: BeforeModel | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # flags may name a tensor by its name in the graph


def from_onnx(loaded: OnnxFile) -> Reference:
    """The other file is the truth on the CPU, since on CUDA a file that needs repair may itself be wrong."""
    return Reference(onnx_runnable(loaded, sessions.SessionSettings("cpu")), BeforeModel("before", lambda: loaded))


def from_opened(opened: OpenedSource, model: ModelProto, arguments: dict[str, Any]) -> Reference:
    """`arguments` are tf2onnx's, for the stock conversion in the `before` row."""
    from tf2onnx_ctpad_handlers import driver

    def stock() -> OnnxFile:
        return OnnxFile(driver.run_stock(opened.frozen, arguments | {"opset": standard_opset(model)}))

    with driver.calling_tf2onnx(f"run {opened.frozen.name}"):
        return Reference(opened.runnable(), BeforeModel("stock tf2onnx", stock), opened.frozen.renames)


def from_source(source: SourceSpec, model: ModelProto, arguments: dict[str, Any]) -> Reference:
    require("tensorflow")
    from tf2onnx_ctpad.sources.loading import open_source

    inputs, outputs = [item.name for item in inputs_of(model)], [value.name for value in model.graph.output]
    return from_opened(open_source(source, (inputs, outputs)), model, arguments)


def from_anything(source: Any, model: ModelProto, arguments: dict[str, Any], **source_options: Any) -> Reference:
    if isinstance(source, ModelProto):
        return from_onnx(load(source))
    if not isinstance(source, str | os.PathLike):
        require("tensorflow")
        from tf2onnx_ctpad.sources.loading import open_object

        return from_opened(open_object(source), model, arguments)
    kind = kind_without_tensorflow(source)
    if kind:
        return from_onnx(load(source)) if kind == "onnx" else Reference(load_bundle(source))
    return from_source(SourceSpec(*locate(source), **source_options), model, arguments)


def kind_without_tensorflow(path: PathLike) -> str | None:
    return {".npz": "reference", ".onnx": "onnx"}.get(Path(path).suffix.lower())
