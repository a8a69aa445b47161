"""The one pass behind `fix` and every conversion: resolve each layer's padding, then rewrite it by a strategy."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TensorProto

from tf2onnx_ctpad.common.constants import MATCHES
from tf2onnx_ctpad.conv_transpose import dynamic_window
from tf2onnx_ctpad.conv_transpose.geometry import Window
from tf2onnx_ctpad.conv_transpose.layer import Layer, flat, read_layers, resolve, tensorflow_disagreement, validate
from tf2onnx_ctpad.conv_transpose.strategies import crop, explicit, float64, grow, subpixel
from tf2onnx_ctpad.conv_transpose.strategies import kernel as kernel_op
from tf2onnx_ctpad.conv_transpose.strategies.interface import Refusal, Strategy
from tf2onnx_ctpad.conv_transpose.tail import Tail, attach_tail, read_tail
from tf2onnx_ctpad.errors import require_choice, warn
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.nodes import all_nodes, is_layer, is_op
from tf2onnx_ctpad.graph.scope import ReadExternal, editing
from tf2onnx_ctpad.graph.storage import ModelLike, load
from tf2onnx_ctpad.passes.dense_layout import absorb_transpose
from tf2onnx_ctpad.passes.fold import fold
from tf2onnx_ctpad.passes.layout import simplify

STRATEGIES: dict[str, Strategy] = {
    "crop": crop.emit,
    "grow": grow.emit,
    "subpixel": subpixel.emit,
    "kernel": kernel_op.emit,
    "explicit": explicit.emit,
}


@dataclass(frozen=True)
class RewriteOptions:
    strategy: str = "crop"
    match: str = "ort"
    fold: bool = False
    converting: bool = False  # a fresh conversion, whose other nodes are ours to tidy as well

    def __post_init__(self) -> None:
        require_choice("strategy", self.strategy, STRATEGIES)
        require_choice("match", self.match, MATCHES)


@dataclass(frozen=True)
class Outcome:
    """What became of one layer."""

    name: str
    place: str
    pads: list[int] | None  # None when they are computed at run time
    action: str
    fell_back: bool = False


def fix(model: ModelLike, *, strategy: str = "crop", match: str = "ort", fold: bool = False) -> ModelProto:
    """Return a copy of `model`, a ModelProto or a path, whose transposed convolutions stay on the GPU.

    `match` says whose reading of an ambiguous node to keep: "ort", "tensorflow" or "ort-1.12". `fold` also folds
    the per-channel constants that follow a layer into it. A path's external weights are loaded into the result.
    """
    options = RewriteOptions(strategy, match, fold)
    loaded = load(model)
    result = loaded.model if loaded.path else loaded.copy().model
    if loaded.path:
        external.embed(result, loaded.path.parent)
    repair(result, options)
    return result


def repair(model: ModelProto, options: RewriteOptions, read_external: ReadExternal | None = None) -> list[Outcome]:
    """Rewrite `model` in place."""
    validate(model)
    outcomes = []
    if any(map(is_layer, all_nodes(model))):
        if options.converting:
            _tidy_layout(model, read_external)
        folded = _fold_all(model, options, read_external) if options.fold else Counter()
        if any(map(_leaves_padding_to_runtime, all_nodes(model))):
            _resolve_dynamic(model, options.match)
        with editing(model, read_external) as root:
            outcomes = [_rewrite(layer, options, folded[layer.scope.place, layer.name]) for layer in read_layers(root)]
    kernel_op.update_imports(model)
    return outcomes


def _leaves_padding_to_runtime(node: NodeProto) -> bool:
    return is_layer(node) and any(item.name in ("auto_pad", "output_shape") for item in node.attribute)


def _resolve_dynamic(model: ModelProto, match: str) -> None:
    """Give constant pads to the layers whose window depends on the input size, so that any strategy can take them."""
    with editing(model) as root:
        for layer in read_layers(root):
            if match == "ort" and (disagreement := tensorflow_disagreement(layer)):
                warn(
                    f"layer {layer.name!r}: {disagreement}. Today's onnxruntime result was kept, so the model can "
                    "differ from TensorFlow. To restore TensorFlow's, repair the original file with --match tensorflow"
                )
            if resolve(layer, match) is None:
                dynamic_window.rewrite(layer, match)


def _tidy_layout(model: ModelProto, read_external: ReadExternal | None) -> None:
    with editing(model, read_external) as root:
        for scope in root.scopes():
            simplify(scope)
    with editing(model, read_external) as root:
        for scope, node in root.walk():
            absorb_transpose(scope, node)


def _fold_all(
    model: ModelProto, options: RewriteOptions, read_external: ReadExternal | None
) -> Counter[tuple[str, str]]:
    folded: Counter[tuple[str, str]] = Counter()
    with editing(model, read_external) as root:
        for layer in read_layers(root):
            folded[layer.scope.place, layer.name] = fold(layer.scope, layer.node)
        for scope, node in root.walk():
            if options.converting and is_op(node, "Conv"):
                fold(scope, node)
    return folded


def _rewrite(layer: Layer, options: RewriteOptions, folded: int) -> Outcome:
    notes = [f"{folded} following node{'s' * (folded > 1)} folded in"] if folded else []
    windows = resolve(layer, options.match)
    assert windows is not None  # _resolve_dynamic has respelled the others
    tail = read_tail(layer, windows, any_slice=options.fold)
    strategy, emit, build = options.strategy, STRATEGIES[options.strategy], layer.scope.builder(layer.name)
    if options.converting and layer.dtype == TensorProto.DOUBLE and strategy != "explicit":
        strategy, emit = "subpixel", float64.emit
    emitted, fell_back = None, False
    if not _already_done(layer, tail, strategy):
        try:
            if tail.is_extended:
                raise Refusal("crop has already extended it")
            emitted = emit(layer, tail.windows, build)
        except Refusal as refusal:
            notes.append(f"not {strategy}: {refusal}")
            strategy, fell_back = "crop", True
            emitted = None if _already_done(layer, tail, strategy) else crop.emit(layer, tail.windows, build)

    action = (
        "already symmetric" if layer.is_symmetric and not tail.slices and not layer.is_ours else f"already {strategy}"
    )
    if emitted:
        attach_tail(layer, tail, build, emitted.rest)
        if emitted.result_type:
            layer.scope.declare(build.nodes[-1].output[0], emitted.result_type)
        action = f"{strategy}: {emitted.form}" + ", one Slice" * any(rest != Window() for rest in emitted.rest)
    pads = None if tail.is_cut_at_run_time else flat(tail.windows)
    notes += ["cut to size at run time"] * tail.is_cut_at_run_time
    return Outcome(layer.name, layer.scope.place, pads, "; ".join([action, *notes]), fell_back)


def _already_done(layer: Layer, tail: Tail, strategy: str) -> bool:
    """Whether the layer has `strategy`'s form already. Leaving it alone is what makes a second run change nothing."""
    if strategy == "subpixel" or tail.has_foreign_slice or layer.is_ours != (strategy == "kernel"):
        return False
    if strategy == "crop":
        return layer.is_explicit and layer.is_symmetric
    return layer.is_explicit and not tail.slices and (layer.is_symmetric or strategy != "grow")
