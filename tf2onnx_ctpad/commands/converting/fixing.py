"""`fix`: running the passes on a model that is already ONNX."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from tf2onnx_ctpad.commands.converting import half_precision
from tf2onnx_ctpad.commands.converting.half_precision import Float16Outcome, to_float16
from tf2onnx_ctpad.commands.converting.originals import keep_original
from tf2onnx_ctpad.commands.converting.verdicts import Verification
from tf2onnx_ctpad.commands.converting.verification import verify_rewrite
from tf2onnx_ctpad.common.files import PathLike, refuse_overwrites
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.conv_transpose.strategies.registry import BY_TARGET
from tf2onnx_ctpad.errors import CtpadWarning
from tf2onnx_ctpad.graph import external, state
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load, save
from tf2onnx_ctpad.measuring.inputs import Data, InputOptions
from tf2onnx_ctpad.passes.centring import restore_centring
from tf2onnx_ctpad.passes.job import Goal, RewriteOptions
from tf2onnx_ctpad.passes.pipeline import run_passes
from tf2onnx_ctpad.passes.serving_record import read_record, record_target, recorded
from tf2onnx_ctpad.passes.targets import Feature, named_target
from tf2onnx_ctpad.placement.auditing import audit


@dataclass(frozen=True)
class Repair:
    outcomes: list[LayerOutcome]
    float16: Float16Outcome | None = None
    verification: Verification | None = None
    kept_original: Path | None = None  # A copy of the input, if the output replaced one that may still be needed.


def fix(
    model: ModelLike,
    *,
    target: str | None = None,
    strategy: str = BY_TARGET,
    match: str = "ort",
    fold: bool = False,
    float16: bool = False,
    float16_data: Data | None = None,
    verify: bool = True,
) -> ModelProto:
    """Return a copy of `model`, a ModelProto or a path, whose transposed convolutions stay on the GPU.

    `target` is "cuda", "cuda-nhwc" or "tensorrt". It picks the strategy, and defaults to what the model records.
    `match` says whose reading of an ambiguous node to keep: "ort", "tensorflow" or "ort-1.12". `fold` also makes
    the whole model lean, as `convert` does. `float16` makes it compute so where that is safe for `float16_data`.
    A path's external weights are loaded into the result.

    Unless `verify` is false, a changed model is run beside the original if onnxruntime is installed. A clear difference
    gives a `CtpadWarning`, and a model that no longer loads or runs a `CtpadError`.
    """
    loaded = load(model)
    options = fix_options(loaded.model, target, strategy, match, fold)
    if loaded.path is None:
        loaded = loaded.copy()
    result = repair(loaded, options, float16_inputs=half_precision.float16_inputs(float16, float16_data), verify=verify)
    if result.verification:
        result.verification.tell_python_caller()
    if loaded.path:
        external.embed(loaded.model, loaded.path.parent)
    return loaded.model


def fix_options(
    model: ModelProto, target: str | None = None, strategy: str = BY_TARGET, match: str = "ort", fold: bool = False
) -> RewriteOptions:
    earlier = recorded(model).target
    chosen = earlier if target is None else named_target(target)
    # The channels-last form is a matter of the whole model, both to make and to undo.
    fold |= target is not None and Feature.CHANNELS_LAST in chosen.features | earlier.features
    return RewriteOptions(Goal.FIX_AND_FOLD if fold else Goal.FIX, strategy, match, chosen, target is not None)


def repair(
    loaded: OnnxFile,
    options: RewriteOptions,
    output: PathLike | None = None,
    float16_inputs: InputOptions | None = None,
    verify: bool = False,
) -> Repair:
    """Rewrite `loaded` in memory, and write it to `output`, which may be its own path."""
    inputs = float16_inputs or InputOptions()
    loaded.protect(output, ())  # Do this while the model still names every data file that it came with.
    refuse_overwrites([output], inputs.files())
    has_record = read_record(loaded.model) is not None
    original = loaded.copy() if verify or output or has_record else loaded
    state.restore_defaults(loaded.model)
    if Feature.GPU_ONLY in recorded(loaded.model).target.features and not options.has(Feature.GPU_ONLY):
        editor = ModelEditor(loaded.model, loaded.read_external)
        restore_centring(editor.root)
        editor.commit()
    options = replace(options, is_for_float16=float16_inputs is not None)
    result = Repair(run_passes(loaded.model, options, loaded.read_external))
    if float16_inputs is not None:
        result = replace(result, float16=to_float16(loaded.model, inputs, loaded.read_external))
    if options.has(Feature.PLAIN_STATE):
        state.store_apart(loaded)
    # The options that `bench` has recorded hold only for the graph that it timed.
    if options.is_target_named or (has_record and loaded.model.graph != original.model.graph):
        record_target(loaded.model, options.target, loaded.read_external)
    if verify and loaded.model != original.model:
        reference, label = reference_for(original, options.match)
        if result.float16 and result.float16.float16_nodes and reference is original:
            label = "the float32 model"
        result = replace(result, verification=verify_rewrite(reference, label, loaded, inputs))
    if output:
        result = replace(result, kept_original=keep_original(original, output, options.match))
        save(loaded, output)
    return result


def reference_for(original: OnnxFile, match: str) -> tuple[OnnxFile, str]:
    """Return the model that a repair must equal, and what to call it.

    That is the original, unless `match` is meant to change its result or onnxruntime refuses its pads.
    """
    is_refused = any(
        item.kind in ("negative-pads", "output-padding") for item in audit(original, target="cuda").findings
    )
    if match == "ort" and not is_refused:
        return original, "the original"
    spelled_out = original.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CtpadWarning)  # The repair itself has already warned.
        run_passes(spelled_out.model, RewriteOptions(Goal.FIX, "explicit", match), spelled_out.read_external)
    return spelled_out, f"the original with its pads written out as --match {match} reads them"
