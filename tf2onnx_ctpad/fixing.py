"""`fix`: running the passes on a model that is already ONNX."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx import ModelProto

from tf2onnx_ctpad.conv_transpose.layer import read_layers
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.strategies.registry import BY_TARGET
from tf2onnx_ctpad.conv_transpose.windows import wrong_side_layers
from tf2onnx_ctpad.conv_transpose.wrong_side import restored_notice
from tf2onnx_ctpad.data.normalization import Normalization
from tf2onnx_ctpad.errors import CtpadWarning, tell
from tf2onnx_ctpad.float16 import step as half_precision
from tf2onnx_ctpad.float16.step import Float16Outcome, Ranges, to_float16
from tf2onnx_ctpad.ir import external, state
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.storage import ModelLike, OnnxFile, load
from tf2onnx_ctpad.passes.job import Goal, RewriteOptions
from tf2onnx_ctpad.passes.lower.centring import restore_centring
from tf2onnx_ctpad.passes.serving_record import read_record, record_target, recorded
from tf2onnx_ctpad.pipeline import lower, run_passes
from tf2onnx_ctpad.targets import CPU, Feature, named_target
from tf2onnx_ctpad.validate.inputs import Data, InputOptions, parsed_normalizations, record_normalizations
from tf2onnx_ctpad.validate.verdicts import Verification
from tf2onnx_ctpad.validate.verification import verify_rewrite


@dataclass(frozen=True)
class Repair:
    outcomes: list[LayerOutcome]
    float16: Float16Outcome | None = None
    verification: Verification | None = None


def fix(
    model: ModelLike,
    *,
    target: str | None = None,
    strategy: str = BY_TARGET,
    match: str | None = None,
    fold: bool = False,
    float16: bool = False,
    float16_data: Data | None = None,
    float16_range: Ranges | None = None,
    normalize: str | Mapping[str, str] | None = None,
    verify: bool = True,
) -> ModelProto:
    """Return a copy of `model`, a ModelProto or a path, that is right and stays on the GPU.

    `target` is "cuda", "cuda-nhwc", "tensorrt" or "cpu". It picks the strategy, and defaults to what the model records.
    `match` says whose reading of an ambiguous node to keep: "ort", "tensorflow" or "ort-1.12". The default is
    TensorFlow's for a file that tf2onnx made, and otherwise onnxruntime's. `fold` also makes the whole model lean, as
    `convert` does. `float16` makes it compute so where that is safe for `float16_data` or `float16_range`. `normalize`
    records how files are scaled for it. A path's external weights are loaded into the result.

    Unless `verify` is false, a changed model is run beside the original. One that differs, or no longer loads or runs,
    gives a `CtpadError`, and one that cannot be verified a `CtpadWarning`.
    """
    inputs = half_precision.float16_inputs(float16, float16_data, float16_range)
    original = load(model)
    loaded = original.copy()
    options = fix_options(loaded.model, target, strategy, match, fold)
    result = repair(loaded, options, inputs, verify, parsed_normalizations(normalize))
    if result.verification:
        result.verification.tell_python_caller()
    tell(filter(None, [restored_notice(original.model, options.match)]))
    if loaded.path:
        external.embed(loaded.model, loaded.path.parent)
    return loaded.model


def fix_options(
    model: ModelProto,
    target: str | None = None,
    strategy: str = BY_TARGET,
    match: str | None = None,
    fold: bool = False,
) -> RewriteOptions:
    earlier = recorded(model).target
    chosen = earlier if target is None else named_target(target)
    # The channels-last form is a matter of the whole model, both to make and to undo.
    fold |= target is not None and Feature.CHANNELS_LAST in chosen.features | earlier.features
    if match is None:
        match = "tensorflow" if wrong_side_layers(model) else "ort"
    return RewriteOptions(Goal.FIX_AND_FOLD if fold else Goal.FIX, strategy, match, chosen, target is not None)


def repair(
    loaded: OnnxFile,
    options: RewriteOptions,
    float16_inputs: InputOptions | None = None,
    verify: bool = False,
    normalize: Mapping[str, Normalization] | None = None,
) -> Repair:
    """Rewrite `loaded` in memory."""
    has_record = read_record(loaded.model) is not None
    original = loaded.copy() if verify or has_record else loaded
    with blaming_damage(loaded.model):
        if state.defaults(loaded.model):
            state.store_first_values(loaded.model, state.first_values(loaded))
        record_normalizations(loaded.model, normalize or {})
        if recorded(loaded.model).target.has(Feature.GPU_ONLY) and not options.has(Feature.GPU_ONLY):
            editor = ModelEditor(loaded.model, loaded.read_external)
            restore_centring(editor.root)
            editor.commit()
        options = replace(options, is_for_float16=float16_inputs is not None)
        result = Repair(run_passes(loaded.model, options, loaded.read_external))
        if float16_inputs is not None:
            result = replace(result, float16=to_float16(loaded.model, float16_inputs, verify, loaded.read_external))
            lower(ModelEditor(loaded.model, loaded.read_external), options)
        # The options that `bench` has recorded hold only for the graph that it timed.
        if options.is_target_named or (has_record and loaded.model.graph != original.model.graph):
            record_target(loaded.model, options.target, loaded.read_external)
        if not verify or loaded.model == original.model:
            return result
        reference, label = reference_for(original, options.match)
        if result.float16 and result.float16.float16_nodes and reference is original:
            label = "the float32 model"
        inputs = (float16_inputs or InputOptions()).as_recorded_in(loaded.model)
        return replace(result, verification=verify_rewrite(reference, label, loaded, inputs))


def reference_for(original: OnnxFile, match: str) -> tuple[OnnxFile, str]:
    """Return the model that a repair must equal, and what to call it.

    That is the original, unless `match` is meant to change its result or onnxruntime refuses its pads.
    """
    layers = read_layers(ModelEditor(original.model).root)
    if match == "ort" and not any(layer.has_negative_pads or layer.has_oversized_output_padding for layer in layers):
        return original, "the original"
    spelled_out = original.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CtpadWarning)  # The repair itself has already warned.
        run_passes(spelled_out.model, RewriteOptions(Goal.FIX, "explicit", match, CPU), spelled_out.read_external)
    return spelled_out, f"the original with its pads written out as --match {match} reads them"
