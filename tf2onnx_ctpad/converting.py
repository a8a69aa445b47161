"""The steps of a conversion, from a source to a written model."""

from __future__ import annotations

import contextlib
import importlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tf2onnx_ctpad.common.files import PathLike, write_atomically
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.errors import CtpadError, CtpadWarning
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.random_ops import random_ops_notice
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceOptions, locate
from tf2onnx_ctpad.load.startup import open_source
from tf2onnx_ctpad.load.unused_options import warn_of_unused_options
from tf2onnx_ctpad.passes.job import Goal
from tf2onnx_ctpad.pipeline import Request, Rewritten, rewrite
from tf2onnx_ctpad.runtime import availability
from tf2onnx_ctpad.targets import CPU, split_targets
from tf2onnx_ctpad.validate.inputs import plain
from tf2onnx_ctpad.validate.verdicts import Verification, not_tried
from tf2onnx_ctpad.validate.verification import verify
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

if TYPE_CHECKING:
    from tf2onnx_ctpad.load.opened import OpenedSource
    from tf2onnx_ctpad_handlers.converted_model import ConvertedModel
    from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues


@dataclass(frozen=True)
class ConvertOptions:
    request: Request = field(default_factory=Request)  # Its target is among those of `tf2onnx`.
    tf2onnx: Tf2onnxOptions = field(default_factory=Tf2onnxOptions)
    output: PathLike | None = None
    output_frozen_graph: PathLike | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # New names, keyed by tensor name.
    rename_inputs: Sequence[str] = ()  # New names, by position.
    rename_outputs: Sequence[str] = ()

    @property
    def outputs(self) -> list[PathLike | None]:
        return [self.output, self.output_frozen_graph]


@dataclass(frozen=True)
class ConversionResult:
    source: OpenedSource
    converted: ConvertedModel
    rewritten: Rewritten
    verification: Verification | None
    notices: list[str]  # What the user must know about the model.

    def write(self, options: ConvertOptions) -> None:
        if options.output:
            self.converted.save(options.output)
        if options.output_frozen_graph and self.source.frozen.graph_def is not None:
            write_atomically(options.output_frozen_graph, self.source.frozen.whole_graph_def().SerializeToString())


def convert_source(source: Source, options: ConvertOptions, progress: Progress = quietly) -> ConversionResult:
    """Load and freeze the source, translate it, run the pipeline, and verify. Nothing is written."""
    target, stock_targets = split_targets(options.tf2onnx.target)
    options = replace(options, tf2onnx=replace(options.tf2onnx, target=stock_targets or None))
    progress(f"Loading {source.name}")
    opened = _load(source, options)
    from tf2onnx_ctpad_handlers import converted_model, driver  # TensorFlow is known to be there by now.

    progress("Converting")
    draft = driver.translate(opened.frozen, options.tf2onnx, source.options.state_as_io, bool(options.request.stream))
    model, request = OnnxModel(draft.model, weights=draft.weights), replace(options.request, target=target)
    rewritten = rewrite(model, request, progress, before_running=lambda: driver.refuse_unsupported_ops(draft))
    notices = [random_ops_notice(draft.model), _frozen_state_notice(draft.conversion.frozen)]
    notices += _switch_notices(opened)
    storage = converted_model.new_storage() if options.tf2onnx.large_model else None
    converted = converted_model.with_weights(draft.model, draft.weights, storage)

    verification = None
    if request.verify:
        progress("Verifying")
        verification = _verify(opened, converted, options, source.options)
    return ConversionResult(opened, converted, rewritten, verification, list(filter(None, notices)))


def _frozen_state_notice(values: FrozenValues) -> str | None:
    if not values.state or values.state_io:
        return None
    return f"As asked, every call starts from the present values of {', '.join(values.state)}."


def _switch_notices(opened: OpenedSource) -> list[str]:
    from tf2onnx_ctpad.load.opened import flags_for_inference

    fixed = ", ".join(f"{plain(name)}={json.dumps(value.tolist())}" for name, value in opened.fixed.items())
    flags = flags_for_inference(opened.for_inference, opened.fixed)
    return [
        f"These inputs are now constants: {fixed}." * bool(fixed),
        f"To turn its training switches off, add {flags}" * bool(flags),
    ]


def verify_again(source: SourceFile, converted: ConvertedModel, options: ConvertOptions) -> Verification:
    """Verify a model that stock's command has made of `source`."""
    try:
        availability.version()
        source = SourceFile(*locate(source.path, source.kind), source.options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CtpadWarning)  # The conversion has already warned.
            opened = _renamed(open_source(source, shapes=options.tf2onnx.shape_override), options)
    except CtpadError as error:
        return not_tried(error)
    return _verify(opened, converted, options, source.options)


def _load(source: Source, options: ConvertOptions) -> OpenedSource:
    if options.tf2onnx.dequantize and source.kind != "tflite":
        raise CtpadError("--dequantize is only for TFLite models")
    warn_of_unused_options(source, options.tf2onnx, options.output_frozen_graph)
    if any(opset.domain == "ai.onnx.contrib" for opset in options.tf2onnx.extra_opset or ()):
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow_text")  # Stock does the same, since this registers the text ops.
    return _renamed(open_source(source, shapes=options.tf2onnx.shape_override), options)


def _verify(
    opened: OpenedSource, converted: ConvertedModel, options: ConvertOptions, reading: SourceOptions
) -> Verification:
    from tf2onnx_ctpad_handlers import driver

    def unfused() -> OnnxModel:
        """Convert again without folding, so that a diagnosis finds each of TensorFlow's tensors."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CtpadWarning)  # The first conversion has already warned.
            draft = driver.translate(opened.frozen, options.tf2onnx, reading.state_as_io)
            rewrite(OnnxModel(draft.model, weights=draft.weights), Request(Goal.FIX, CPU, "crop"))
        draft.weights.embed(draft.model)
        return OnnxModel(draft.model)

    as_nchw = [opened.frozen.renames.get(name, name) for name in options.tf2onnx.as_nchw]
    try:
        inputs = options.request.inputs.as_recorded_in(converted.model)
        return verify(opened, converted, as_nchw, unfused, inputs, reading.any_size)
    except CtpadError as error:
        if not options.tf2onnx.continue_on_error:
            raise
        return not_tried(error.__cause__)


def _renamed(opened: OpenedSource, options: ConvertOptions) -> OpenedSource:
    frozen = opened.frozen
    renames = {**frozen.renames, **options.renames}
    for side, tensors, names in (
        ("inputs", frozen.inputs or [], options.rename_inputs),
        ("outputs", frozen.outputs or [], options.rename_outputs),
    ):
        if len(names) > len(tensors):
            raise CtpadError(
                f"--rename-{side} has {len(names)} name(s) for these {side}: {tensors or f'(give --{side})'}"
            )
        renames.update(zip(tensors, names, strict=False))
    public = {frozen.renames.get(tensor, tensor): name for tensor, name in renames.items()}
    return replace(opened, frozen=replace(frozen, renames=renames), runnable=lambda: opened.runnable().renamed(public))
