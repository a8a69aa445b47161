"""The steps of a conversion, from a source to a written model."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tf2onnx_ctpad.common.files import PathLike, refuse_overwrites, write_atomically
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose.strategies.registry import BY_TARGET, STRATEGIES
from tf2onnx_ctpad.data.normalization import Normalization
from tf2onnx_ctpad.errors import CtpadError, CtpadWarning, require_choice
from tf2onnx_ctpad.float16.step import Float16Outcome, to_float16
from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.random_ops import random_ops_notice
from tf2onnx_ctpad.ir.storage import OnnxFile
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceOptions, locate
from tf2onnx_ctpad.load.startup import open_source
from tf2onnx_ctpad.load.unused_options import warn_of_unused_options
from tf2onnx_ctpad.passes.job import Goal, RewriteOptions
from tf2onnx_ctpad.passes.serving_record import record_target, recorded
from tf2onnx_ctpad.pipeline import lower, run_passes
from tf2onnx_ctpad.runtime import availability
from tf2onnx_ctpad.targets import CPU, split_targets
from tf2onnx_ctpad.validate.inputs import InputOptions, record_normalizations
from tf2onnx_ctpad.validate.verdicts import Verification, not_tried
from tf2onnx_ctpad.validate.verification import verify
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

if TYPE_CHECKING:
    from tf2onnx_ctpad.load.opened import OpenedSource
    from tf2onnx_ctpad_handlers.converted_model import ConvertedModel
    from tf2onnx_ctpad_handlers.freezing.functions import FrozenValues


@dataclass(frozen=True)
class ConvertOptions:
    tf2onnx: Tf2onnxOptions = field(default_factory=Tf2onnxOptions)
    strategy: str = BY_TARGET
    output: PathLike | None = None
    output_frozen_graph: PathLike | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # New names, keyed by tensor name.
    rename_inputs: Sequence[str] = ()  # New names, by position.
    rename_outputs: Sequence[str] = ()
    verify: bool = True
    float16_inputs: InputOptions | None = None  # If given, use float16 and measure value ranges on these.
    normalize: Mapping[str, Normalization] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("strategy", self.strategy, STRATEGIES)

    @property
    def outputs(self) -> list[PathLike | None]:
        return [self.output, self.output_frozen_graph]


@dataclass(frozen=True)
class ConversionResult:
    source: OpenedSource
    converted: ConvertedModel
    verification: Verification | None
    float16: Float16Outcome | None
    notices: list[str]  # What the user must know about the model.

    def write(self, options: ConvertOptions) -> None:
        if options.output:
            self.converted.save(options.output)
        if options.output_frozen_graph and self.source.frozen.graph_def is not None:
            write_atomically(options.output_frozen_graph, self.source.frozen.whole_graph_def().SerializeToString())


def convert_source(source: Source, options: ConvertOptions, progress: Progress = quietly) -> ConversionResult:
    """Load and freeze the source, translate it, run the passes, compute in float16, and verify. Nothing is written."""
    target, stock_targets = split_targets(options.tf2onnx.target)
    options = replace(options, tf2onnx=replace(options.tf2onnx, target=stock_targets or None))
    rewriting = RewriteOptions(
        Goal.CONVERT, options.strategy, target=target, is_for_float16=options.float16_inputs is not None
    )
    progress(f"Loading {source.name}")
    opened = _load(source, options)
    from tf2onnx_ctpad_handlers import converted_model, driver  # TensorFlow is known to be there by now.

    progress("Converting")
    draft = driver.translate(opened.frozen, options.tf2onnx, source.options.state_as_io, target)
    model, weights = draft.model, draft.weights
    outcomes = run_passes(model, rewriting, weights.read, weights.tensor)
    driver.refuse_unsupported_ops(draft)
    driver.record_state(draft)
    record_normalizations(model, options.normalize)

    float16 = None
    if options.float16_inputs is not None:
        progress("Measuring for float16")
        float16 = to_float16(model, options.float16_inputs, options.verify, weights.read, weights.tensor)
        lower(ModelEditor(model, weights.read, weights.tensor), rewriting)
    record_target(model, target, weights.read)
    notices = [random_ops_notice(model), _frozen_state_notice(draft.conversion.frozen)]
    converted = converted_model.with_weights(model, weights, outcomes, options.tf2onnx.large_model)

    verification = None
    if options.verify:
        progress("Verifying")
        verification = _verify(opened, converted, options, source.options)
    return ConversionResult(opened, converted, verification, float16, list(filter(None, notices)))


def _frozen_state_notice(values: FrozenValues) -> str | None:
    if not values.state or values.state_io:
        return None
    return f"As asked, every call starts from the present values of {', '.join(values.state)}."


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
    refuse_overwrites(options.outputs, [*source.files(), *(options.float16_inputs or InputOptions()).files()])
    warn_of_unused_options(source, options.tf2onnx, options.output_frozen_graph)
    if any(opset.domain == "ai.onnx.contrib" for opset in options.tf2onnx.extra_opset or ()):
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow_text")  # Stock does the same, since this registers the text ops.
    return _renamed(open_source(source, shapes=options.tf2onnx.shape_override), options)


def _verify(
    opened: OpenedSource, converted: ConvertedModel, options: ConvertOptions, reading: SourceOptions
) -> Verification:
    from tf2onnx_ctpad_handlers import driver

    target = recorded(converted.model).target

    def unfused() -> OnnxFile:
        """Convert again without folding, so that a diagnosis finds each of TensorFlow's tensors."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CtpadWarning)  # The first conversion has already warned.
            draft = driver.translate(opened.frozen, options.tf2onnx, reading.state_as_io, target)
            run_passes(
                draft.model, RewriteOptions(Goal.FIX, "crop", target=CPU), draft.weights.read, draft.weights.tensor
            )
            driver.record_state(draft)
        draft.weights.embed(draft.model)
        return OnnxFile(draft.model)

    as_nchw = [opened.frozen.renames.get(name, name) for name in options.tf2onnx.as_nchw]
    try:
        inputs = (options.float16_inputs or InputOptions()).as_recorded_in(converted.model)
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
