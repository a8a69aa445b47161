"""`fix`: running the passes on a model that is already ONNX.

Without --fold, little changes beside the repaired nodes. The target is recorded, state with defaults becomes required,
stored shapes that contradict the graph go, and so does a leftover `ctpad` import. A local function whose calls need
different repairs is copied for each, and our op raises the IR version to 8.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace

from onnx import ModelProto

from tf2onnx_ctpad.conv_transpose.layer import read_layers
from tf2onnx_ctpad.conv_transpose.windows import wrong_side_layers
from tf2onnx_ctpad.conv_transpose.wrong_side import restored_notice
from tf2onnx_ctpad.errors import CtpadWarning, tell
from tf2onnx_ctpad.float16.step import Ranges, float16_inputs
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.storage import ModelLike, load
from tf2onnx_ctpad.passes.job import Goal
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.pipeline import Request, Rewritten, rewrite
from tf2onnx_ctpad.targets import CPU, Feature, named_target
from tf2onnx_ctpad.validate.inputs import Data, parsed_normalizations
from tf2onnx_ctpad.validate.verdicts import Verdict, Verification
from tf2onnx_ctpad.validate.verification import require_to_run, verify_rewrite


def fix(
    model: ModelLike,
    *,
    target: str | None = None,
    strategy: str | None = None,
    match: str | None = None,
    fold: bool = False,
    float16: bool = False,
    float16_data: Data | None = None,
    float16_range: Ranges | None = None,
    normalize: str | Mapping[str, str] | None = None,
    stream: int | None = None,
    verify: bool = True,
) -> ModelProto:
    """Return a copy of `model`, a ModelProto or a path, that is right and stays on the GPU.

    `target` is "cuda", "cuda-nhwc", "tensorrt" or "cpu". It picks the strategy, and defaults to what the model records.
    `match` says whose reading of an ambiguous node to keep: "ort", "tensorflow" or "ort-1.12". The default is
    TensorFlow's for a file that tf2onnx made, and otherwise onnxruntime's. `fold` also makes the whole model lean, as
    `convert` does. `float16` makes it compute so where that is safe for `float16_data` or `float16_range`. `normalize`
    records how files are scaled for it. `stream` makes an offline model take that many steps in each call. A path's
    external weights are loaded into the result.

    Unless `verify` is false, a changed model is run beside the original. One that differs, or no longer loads or runs,
    gives a `CtpadError`, and one that cannot be verified a `CtpadWarning`.
    """
    inputs = float16_inputs(float16, float16_data, float16_range)
    original = load(model)
    common = Request(
        strategy=strategy, float16=inputs, normalize=parsed_normalizations(normalize), stream=stream, verify=verify
    )
    request = fix_request(original.proto, target, match, fold, common)
    fixed, _, verification = repair(original, request)
    if verification:
        verification.tell_python_caller()
    tell(filter(None, [restored_notice(original.proto, request.match)]))
    if fixed.path:
        external.embed(fixed.proto, fixed.path.parent)
    return fixed.proto


def fix_request(
    model: ModelProto,
    target: str | None = None,
    match: str | None = None,
    fold: bool = False,
    common: Request = Request(verify=False),  # noqa: B008
) -> Request:
    chosen = None if target is None else named_target(target)
    # The channels-last form is a matter of the whole model, both to make and to undo.
    fold |= chosen is not None and Feature.CHANNELS_LAST in chosen.features | recorded(model).target.features
    fold |= common.stream is not None
    if match is None:
        match = "tensorflow" if wrong_side_layers(model) else "ort"
    return replace(common, goal=Goal.FIX_AND_FOLD if fold else Goal.FIX, target=chosen, match=match)


def repair(original: OnnxModel, request: Request) -> tuple[OnnxModel, Rewritten, Verification | None]:
    """Return a rewritten copy. It is verified if that is asked for and anything has changed."""
    fixed = original.copy()
    with blaming_damage(original.proto):
        rewritten = rewrite(fixed, request)
        verification = None
        if request.verify and fixed.proto != original.proto:
            reference, label = reference_for(original, request.match)
            if rewritten.float16 and rewritten.float16.float16_nodes and reference is original:
                label = "the float32 model"
            verification = verify_rewrite(reference, label, fixed, request.inputs.as_recorded_in(fixed.proto))
        if request.verify and (verification is None or verification.verdict is Verdict.NOT_TRIED):
            require_to_run(fixed)
        return fixed, rewritten, verification


def reference_for(original: OnnxModel, match: str) -> tuple[OnnxModel, str]:
    """Return the model that a repair must equal, and what to call it.

    That is the original, unless `match` is meant to change its result or onnxruntime refuses its pads.
    """
    layers = read_layers(graph_of(original.proto))
    if match == "ort" and not any(layer.has_negative_pads or layer.has_oversized_output_padding for layer in layers):
        return original, "the original"
    spelled_out = original.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CtpadWarning)  # The repair itself has already warned.
        rewrite(spelled_out, Request(Goal.FIX, CPU, "explicit", match))
    return spelled_out, f"the original with its pads written out as --match {match} reads them"
