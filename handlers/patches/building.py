"""Running our passes on the model that tf2onnx has built."""

from __future__ import annotations

import logging
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad import __version__
from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.conv_transpose.outcome_text import action_text, layer_text, pads_text
from tf2onnx_ctpad.errors import LayerError, printable
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.nodes import all_nodes, is_op, keep_only, label
from tf2onnx_ctpad.passes.fourier_layers import tf32_notice
from tf2onnx_ctpad.passes.job import Goal, RewriteOptions
from tf2onnx_ctpad.passes.pipeline import run_passes
from tf2onnx_ctpad_handlers import Graph, large_model, state
from tf2onnx_ctpad_handlers.idioms.conv_transpose import SPATIAL_RANKS
from tf2onnx_ctpad_handlers.patches.patch import argument
from tf2onnx_ctpad_handlers.patches.workarounds import numpy_product

_logger = logging.getLogger("tf2onnx.ctpad")


def make_model(original: Any, graph: Graph, *args: Any, **kwargs: Any) -> ModelProto:
    storage = argument("external_tensor_storage", original, graph, *args, **kwargs)
    with numpy_product():
        model: ModelProto = original(graph, *args, **kwargs)
    keep_only(model.opset_import, lambda item: item.domain != DOMAIN)  # it has the plugin's version, not our op's
    for node in all_nodes(model):
        if is_op(node, "Identity"):
            del node.input[1:]  # some handlers leave the others, and count on an optimiser to drop the node
        if is_op(node, *SPATIAL_RANKS):
            raise LayerError(label(node), "tf2onnx left it unconverted: its log has the reason")

    conversion = state.running.get() or state.Conversion()  # a stock user may build the model on another thread
    options = RewriteOptions(Goal.CONVERT if conversion.runs_passes else Goal.FIX, conversion.strategy)
    if conversion.weights:
        conversion.outcomes = run_passes(model, options, conversion.weights.read, conversion.weights.tensor)
    else:
        conversion.outcomes = run_passes(model, options, large_model.reader(storage))
    if not conversion.is_our_call and (notice := tf32_notice(ModelEditor(model, large_model.reader(storage)).root)):
        _logger.warning("%s", printable(notice))
    if storage is not None:
        large_model.update_storage(model, storage)
    _logger.info("tf2onnx-ctpad %s converted %d transposed convolution(s)", __version__, len(conversion.outcomes))
    for item in conversion.outcomes:
        line = f"  {layer_text(item.name, item.place)}: pads {pads_text(item.pads)}; {action_text(item)}"
        _logger.info("%s", printable(line))
    return model
