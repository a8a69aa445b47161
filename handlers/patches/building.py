"""The end of a conversion through the plugin, where our passes run on the model that tf2onnx has built."""

from __future__ import annotations

import logging
from pathlib import PureWindowsPath
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad import __version__
from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.conv_transpose.outcome import action_text, layer_text, pads_text
from tf2onnx_ctpad.errors import LayerError, printable
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import all_nodes, is_op, keep_only, label, reads
from tf2onnx_ctpad.ir.random_ops import random_ops_notice
from tf2onnx_ctpad.ir.weights import WeightStore
from tf2onnx_ctpad.pipeline import Request, rewrite
from tf2onnx_ctpad.targets import Target
from tf2onnx_ctpad_handlers import Graph, converted_model, state
from tf2onnx_ctpad_handlers.idioms.conv_transpose import SPATIAL_RANKS
from tf2onnx_ctpad_handlers.matching.context import OP_PREFIX
from tf2onnx_ctpad_handlers.ops.scatter import SCATTER_OF_ROWS
from tf2onnx_ctpad_handlers.patches.patch import argument
from tf2onnx_ctpad_handlers.patches.workarounds import numpy_product

_logger = logging.getLogger("tf2onnx.ctpad")


def make_model(original: Any, graph: Graph, *args: Any, **kwargs: Any) -> ModelProto:
    """Build the model. A stock function returns it from here, so for those our passes must run here too."""
    with numpy_product():
        model: ModelProto = original(graph, *args, **kwargs)
    model.graph.doc_string = _without_folders(model.graph.doc_string)
    if not state.of_our_call():
        clean_up(model)
        _run_passes(
            model, state.current().target, argument("external_tensor_storage", original, graph, *args, **kwargs)
        )
    return model


def _without_folders(description: str) -> str:
    """A path can tell of its owner's account, project or patient, and the file is meant to be handed on."""
    start, found, source = description.partition("converted from ")
    return start + found + PureWindowsPath(source).name  # That kind of path takes both separators.


def clean_up(model: ModelProto) -> None:
    """Remove what tf2onnx leaves for its own optimisers, and refuse an idiom that it has skipped."""
    keep_only(model.opset_import, lambda item: item.domain != DOMAIN)  # It has the plugin's version, not our op's.
    for node in all_nodes(model):
        if is_op(node, SCATTER_OF_ROWS):
            node.op_type = "ScatterND"
        if is_op(node, "Identity"):
            del node.input[1:]  # Some handlers leave the other inputs in place.
        if is_op(node, "Transpose"):
            for perm in (item.ints for item in node.attribute if item.name == "perm"):
                perm[:] = [axis % len(perm) for axis in perm]  # TensorFlow takes negative axes, and ONNX does not.
        if is_op(node, *SPATIAL_RANKS) or node.op_type.startswith(OP_PREFIX):
            raise LayerError(label(node), "tf2onnx left it unconverted: its log has the reason")
    read = {name for node in model.graph.node for name in reads(node)}
    read.update(value.name for value in (*model.graph.input, *model.graph.output))
    keep_only(model.graph.initializer, lambda tensor: tensor.name in read)  # onnxruntime warns of any other.


def _run_passes(model: ModelProto, target: Target, storage: Any) -> None:
    weights = WeightStore()
    weights.adopt(model, {} if storage is None else storage.name_to_tensor_data)
    outcomes = rewrite(OnnxModel(model, weights=weights), Request(target=target)).layers
    converted_model.with_weights(model, weights, storage)
    if notice := random_ops_notice(model):
        _logger.warning("%s", printable(notice))
    _logger.info("tf2onnx-ctpad %s converted %d transposed convolution(s)", __version__, len(outcomes))
    for item in outcomes:
        line = f"  {layer_text(item.name, item.place)}: pads {pads_text(item.pads)}; {action_text(item)}"
        _logger.info("%s", printable(line))
