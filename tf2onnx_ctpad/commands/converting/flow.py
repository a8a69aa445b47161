"""From a source to a written model."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tf2onnx_ctpad.commands.converting.half_precision import Float16Outcome, to_float16
from tf2onnx_ctpad.commands.converting.verdicts import Verification, not_tried
from tf2onnx_ctpad.commands.converting.verification import verify
from tf2onnx_ctpad.common.files import PathLike, refuse_overwrites, write_atomically
from tf2onnx_ctpad.common.progress import Progress, quietly
from tf2onnx_ctpad.conv_transpose.strategies.registry import DEFAULT, STRATEGIES
from tf2onnx_ctpad.errors import CtpadError, CtpadWarning, require_choice
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.measuring.inputs import InputOptions
from tf2onnx_ctpad.passes.fourier_layers import tf32_notice
from tf2onnx_ctpad.sources.spec import Source
from tf2onnx_ctpad.sources.startup import open_source
from tf2onnx_ctpad.sources.unused_options import warn_of_unused_options

if TYPE_CHECKING:
    from tf2onnx_ctpad.sources.opened import OpenedSource
    from tf2onnx_ctpad_handlers.driver import ConvertedModel
    from tf2onnx_ctpad_handlers.state import Conversion


@dataclass(frozen=True)
class ConvertOptions:
    arguments: dict[str, Any] = field(default_factory=dict)  # tf2onnx's own
    strategy: str = DEFAULT
    output: PathLike | None = None
    output_frozen_graph: PathLike | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # by tensor name
    rename_inputs: Sequence[str] = ()  # by position
    rename_outputs: Sequence[str] = ()
    verify: bool = True
    float16_inputs: InputOptions | None = None  # given for float16: what its values are measured on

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
    tf32_notice: str | None


def convert_source(source: Source, options: ConvertOptions, progress: Progress = quietly) -> ConversionResult:
    if options.arguments.get("dequantize") and source.kind != "tflite":
        raise CtpadError("--dequantize is only for TFLite models")
    inputs = options.float16_inputs or InputOptions()
    refuse_overwrites(options.outputs, [*source.files(), *inputs.files()])
    warn_of_unused_options(source, options.arguments | {"output_frozen_graph": options.output_frozen_graph})

    progress(f"Loading {source.name}")
    if any(opset.domain == "ai.onnx.contrib" for opset in options.arguments.get("extra_opset") or ()):
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow_text")  # as stock does: it registers the text ops
    opened = _renamed(open_source(source, shapes=options.arguments.get("shape_override")), options)
    from tf2onnx_ctpad_handlers import driver, state  # TensorFlow is known to be there by now

    progress("Converting")
    wishes = state.Conversion(strategy=options.strategy, state_as_io=source.options.state_as_io)
    draft = driver.run(opened.frozen, options.arguments, wishes)
    float16 = None
    if options.float16_inputs is not None:
        progress("Measuring for float16")
        float16 = to_float16(draft.model, inputs, draft.weights.read, draft.weights.tensor)
    notice = tf32_notice(ModelEditor(draft.model, draft.weights.read).root)
    converted = draft.finished(options.arguments.get("large_model", False))
    verification = None
    if options.verify:
        progress("Verifying")
        verification = _verified(opened, converted, options, wishes, inputs)
    if options.output:
        converted.save(options.output)
    if options.output_frozen_graph and opened.frozen.graph_def is not None:
        write_atomically(options.output_frozen_graph, opened.frozen.whole_graph_def().SerializeToString())
    return ConversionResult(opened, converted, verification, float16, notice)


def _verified(
    opened: OpenedSource, converted: ConvertedModel, options: ConvertOptions, wishes: Conversion, inputs: InputOptions
) -> Verification:
    from tf2onnx_ctpad_handlers import driver

    def unfused() -> OnnxFile:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CtpadWarning)  # they have been given once
            plain = replace(wishes, strategy=DEFAULT, runs_passes=False)
            return OnnxFile(driver.run(opened.frozen, options.arguments, plain).finished(large=False).model)

    as_nchw = [name for key in ("inputs_as_nchw", "outputs_as_nchw") for name in options.arguments.get(key) or ()]
    try:
        return verify(opened, converted, [opened.frozen.renames.get(name, name) for name in as_nchw], unfused, inputs)
    except CtpadError as error:
        if not options.arguments.get("continue_on_error"):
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
