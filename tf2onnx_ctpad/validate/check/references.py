"""What a model can be checked against, and the `before` row that each kind of reference brings."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from tf2onnx_ctpad.errors import CtpadError, CtpadWarning, LayerError
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import standard_opset
from tf2onnx_ctpad.ir.storage import load
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceObject, SourceOptions, locate
from tf2onnx_ctpad.load.startup import open_source
from tf2onnx_ctpad.load.unused_options import warn_of_unused_options
from tf2onnx_ctpad.runtime.runnable import Runnable, fed_inputs, inputs_of
from tf2onnx_ctpad.validate.alignment import align, narrower_inputs
from tf2onnx_ctpad.validate.check.bundle import ReferenceBundle, load_bundle
from tf2onnx_ctpad.validate.onnx_runnable import as_written
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

if TYPE_CHECKING:
    from tf2onnx_ctpad.load.opened import OpenedSource

_KINDS_BY_SUFFIX = {".npz": "reference", ".onnx": "onnx"}


@dataclass(frozen=True)
class BeforeModel:
    label: str
    make: Callable[[], OnnxModel]


@dataclass(frozen=True)
class Reference:
    truth: Runnable | ReferenceBundle
    before: BeforeModel | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # Flags may use a tensor's name in the graph.


def from_onnx(loaded: OnnxModel) -> Reference:
    """Use an ONNX file as the reference. It runs on the CPU, since a file that needs repair may be wrong on CUDA."""
    with blaming_damage(loaded.proto):
        return Reference(as_written(loaded))


def from_opened(opened: OpenedSource, model: ModelProto, options: Tf2onnxOptions) -> Reference:
    """Use a TensorFlow model as the reference. `options` are for the stock conversion in the `before` row."""
    from tf2onnx_ctpad_handlers import driver

    def stock() -> OnnxModel:
        return OnnxModel(driver.run_stock(opened.frozen, replace(options, opset=standard_opset(model))))

    with driver.calling_tf2onnx(f"run {opened.frozen.name}"):
        return Reference(opened.runnable(), BeforeModel("stock tf2onnx", stock), opened.frozen.renames)


def locate_reference(source: Any, options: SourceOptions, kind: str | None = None) -> Source:
    """Identify `source`, which is a model in memory or a path whose `kind` a flag may have given."""
    if isinstance(source, str | os.PathLike):
        kind = kind or _KINDS_BY_SUFFIX.get(Path(source).suffix.lower())
        if kind in _KINDS_BY_SUFFIX.values():
            return SourceFile(str(kind), Path(source), options)
        return SourceFile(*locate(source, kind, bool(options.imports)), options)
    if isinstance(source, ModelProto):
        return SourceObject("onnx", source, options)
    if hasattr(source, "layers"):
        return SourceObject("keras object", source, options)
    if hasattr(source, "input_signature"):
        return SourceObject("function", source, options)
    raise CtpadError(f"expected a path, a ModelProto, a Keras model or a tf.function, not {type(source).__name__}")


def needs_tensorflow(source: Source) -> bool:
    return source.kind not in _KINDS_BY_SUFFIX.values()


def files_of(source: Source) -> list[Path]:
    return _onnx(source).files() if source.kind == "onnx" else list(source.files())


def _onnx(source: Source) -> OnnxModel:
    return load(source.path if isinstance(source, SourceFile) else source.model)


def open_reference(source: Source, model: ModelProto, options: Tf2onnxOptions) -> Reference:
    warn_of_unused_options(source, options)
    if source.kind == "onnx":
        return from_onnx(_onnx(source))
    if source.kind == "reference":
        return Reference(load_bundle(source.name))
    hints = [item.name for item in inputs_of(model)], [value.name for value in model.graph.output]
    reference = from_opened(open_source(source, hints, options.shape_override), model, options)
    if (
        source.kind in ("keras", "keras object")
        and not source.options.any_size
        and _is_narrower(reference, model, options)
    ):
        freed = replace(source, options=replace(source.options, any_size=True))
        with suppress(LayerError), warnings.catch_warnings():  # It then stays at its size, which `check` reports.
            warnings.simplefilter("ignore", CtpadWarning)
            return from_opened(open_source(freed, hints, options.shape_override), model, options)
    return reference


def _is_narrower(reference: Reference, model: ModelProto, options: Tf2onnxOptions) -> bool:
    """Return whether the source was saved at one size, and the model takes others."""
    assert isinstance(reference.truth, Runnable)
    ours, as_nchw = fed_inputs(model), [reference.renames.get(name, name) for name in options.as_nchw]
    return bool(narrower_inputs(ours, align(reference.truth, ours, reference.truth.outputs, as_nchw, []).inputs))
