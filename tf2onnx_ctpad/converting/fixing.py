"""`fix`: the passes on a model that is already ONNX."""

from __future__ import annotations

from onnx import ModelProto

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.storage import ModelLike, OnnxFile, load, save
from tf2onnx_ctpad.passes.job import RewriteOptions, fix_options
from tf2onnx_ctpad.passes.pipeline import run_passes


def fix(model: ModelLike, *, strategy: str = "crop", match: str = "ort", fold: bool = False) -> ModelProto:
    """Return a copy of `model`, a ModelProto or a path, whose transposed convolutions stay on the GPU.

    `match` says whose reading of an ambiguous node to keep: "ort", "tensorflow" or "ort-1.12". `fold` also folds
    the per-channel constants that follow a layer into it. A path's external weights are loaded into the result.
    """
    options = fix_options(strategy, match, fold)
    loaded = load(model)
    if loaded.path is None:
        loaded = loaded.copy()
    repair(loaded, options)
    if loaded.path:
        external.embed(loaded.model, loaded.path.parent)
    return loaded.model


def repair(loaded: OnnxFile, options: RewriteOptions, output: PathLike | None = None) -> list[LayerOutcome]:
    """Rewrite `loaded` in memory, and write it to `output`, which may be its own path."""
    loaded.protect(output, ())  # now, while the model still names every data file that it came with
    outcomes = run_passes(loaded.model, options, loaded.read_external)
    if output:
        save(loaded, output)
    return outcomes
