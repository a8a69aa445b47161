"""Sentences on what a conversion or a repair has gained, and on what `--fold` would."""

from __future__ import annotations

import warnings

from tf2onnx_ctpad.conv_transpose.cuda_rules import unsafe_layers
from tf2onnx_ctpad.errors import CtpadError, CtpadWarning
from tf2onnx_ctpad.fixing import fix_request, repair
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import all_nodes
from tf2onnx_ctpad.passes.serving_record import recorded
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.targets import Feature

_MOST_FOLDED_BYTES = 1 << 28  # A trial on more weights would take too long for a hint.


def copies_sentence(converted: OnnxModel) -> str:
    (answer,) = probe.ask([converted])
    if not isinstance(answer, probe.Answer):
        return f"Copies between host and GPU were not counted: {answer}."
    advice = " `audit` shows the cause of each." if answer.copies else ""
    return f"Copies between host and GPU, in the CUDA provider's placement: {answer.copies or 'none'}.{advice}"


def gains(original: OnnxModel, repaired: OnnxModel, asks_the_provider: bool) -> str:
    if original.proto == repaired.proto:
        return "Nothing needed changing."
    models = (original, repaired)
    counts = {}
    is_for_cuda = recorded(repaired.proto).target.has(Feature.CUDA)
    if is_for_cuda:
        counts["layers off the GPU"] = [len(unsafe_layers(item.proto)) for item in models]
    if is_for_cuda and asks_the_provider:
        copies = [answer.copies for answer in probe.ask(models) if isinstance(answer, probe.Answer)]
        if len(copies) == len(models):
            counts["host/GPU copies in the CUDA provider's placement"] = copies
    counts["nodes"] = [sum(1 for _ in all_nodes(item.proto)) for item in models]
    return f"Before and after: {'; '.join(f'{name} {before} -> {after}' for name, (before, after) in counts.items())}."


def fold_sentence(model: OnnxModel, command: str) -> str | None:
    """Say what `command`, which has --fold, would gain over a plain repair, if that is worth a run."""
    if model.weight_bytes > _MOST_FOLDED_BYTES or model.data_files():  # A plain repair reads no external weights.
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CtpadWarning)
            results = [repair(model, fix_request(model.proto, fold=fold))[0] for fold in (False, True)]
    except CtpadError:  # `audit` and `fix` tell of that in their own way.
        return None
    before, after = (sum(node.op_type != "Constant" for node in all_nodes(item.proto)) for item in results)
    if before - after < max(before / 10, 2):
        return None
    repaired = "" if results[0].proto.graph.node == model.proto.graph.node else ", counted after its repairs"
    return f"--fold would take it from {before} nodes to {after}{repaired}. Run: {command}"
