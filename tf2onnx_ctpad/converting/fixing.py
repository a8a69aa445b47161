"""`fix`: the passes on a model that is already ONNX."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto

from tf2onnx_ctpad.common.files import PathLike, refuse_overwrites
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.converting import narrowing
from tf2onnx_ctpad.converting.narrowing import Float16Outcome, to_float16
from tf2onnx_ctpad.converting.verification import Verdict, Verification, verify_rewrite
from tf2onnx_ctpad.errors import warn
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load, save
from tf2onnx_ctpad.measuring.inputs import Data, InputOptions
from tf2onnx_ctpad.passes.job import RewriteOptions, fix_options
from tf2onnx_ctpad.passes.pipeline import run_passes


@dataclass(frozen=True)
class Repair:
    outcomes: list[LayerOutcome]
    float16: Float16Outcome | None = None
    verification: Verification | None = None  # of float16 against float32


def fix(
    model: ModelLike,
    *,
    strategy: str = "crop",
    match: str = "ort",
    fold: bool = False,
    float16: bool = False,
    float16_data: Data | None = None,
) -> ModelProto:
    """Return a copy of `model`, a ModelProto or a path, whose transposed convolutions stay on the GPU.

    `match` says whose reading of an ambiguous node to keep: "ort", "tensorflow" or "ort-1.12". `fold` also folds
    the per-channel constants that follow a layer into it. `float16` makes it compute so where that is safe for
    `float16_data`, and warns if the result then clearly differs. A path's external weights are loaded into the result.
    """
    options = fix_options(strategy, match, fold)
    loaded = load(model)
    if loaded.path is None:
        loaded = loaded.copy()
    verification = repair(loaded, options, float16_inputs=narrowing.float16_inputs(float16, float16_data)).verification
    if verification and verification.verdict is Verdict.DIFFERS:
        warn(verification.message)
    if loaded.path:
        external.embed(loaded.model, loaded.path.parent)
    return loaded.model


def repair(
    loaded: OnnxFile,
    options: RewriteOptions,
    output: PathLike | None = None,
    float16_inputs: InputOptions | None = None,
) -> Repair:
    """Rewrite `loaded` in memory, and write it to `output`, which may be its own path."""
    loaded.protect(output, ())  # now, while the model still names every data file that it came with
    result = Repair(run_passes(loaded.model, options, loaded.read_external))
    if float16_inputs is not None:
        refuse_overwrites([output], float16_inputs.files())
        original = loaded.copy()
        outcome = to_float16(loaded.model, float16_inputs, loaded.read_external)
        verification = verify_rewrite(original, loaded, float16_inputs) if outcome.narrowed else None
        result = Repair(result.outcomes, outcome, verification)
    if output:
        save(loaded, output)
    return result
