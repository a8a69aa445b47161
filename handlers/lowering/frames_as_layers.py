"""`tf.signal.frame` and `overlap_and_add` as a convolution and a transposed one, which is how a stream follows them.

Offline they stay as they are, which takes less work.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef
from tf2onnx_ctpad_handlers.freezing.weight_placeholders import Weights
from tf2onnx_ctpad_handlers.lowering.fourier import LONGEST, framed, overlapped
from tf2onnx_ctpad_handlers.lowering.framing import FrameFinder
from tf2onnx_ctpad_handlers.lowering.pairs import Tensor


def has_work(graph_def: GraphDef, ops_of_the_user: Collection[str]) -> bool:
    return any(node.op in ("GatherV2", "Sum") for node in graph_def.node)


def lower(
    graph: Any, graph_def: GraphDef, weights: Weights, io_tensors: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    finder, replaced = FrameFinder(graph, {}), {}
    for op in graph.get_operations():
        is_framing = op.type == "Reshape" and op.inputs[0].op.type == "GatherV2"
        frames = op.outputs[0] if is_framing else op.inputs[0] if op.type == "Pad" else None
        if frames is None or frames.dtype != tf.float32 or not frames.shape.rank:
            continue
        with tf.name_scope(f"{op.name}/layer/"):
            if is_framing and (found := finder.before(frames)) and len(found.window) <= LONGEST:
                replaced[frames.name] = framed(found, np.eye(len(found.window)))
            elif not is_framing and 0 < (length := frames.shape[-1] or 0) <= LONGEST:
                found = finder.behind(frames, length)
                if found and len(found.window) > found.step:
                    replaced[found.signal.name] = overlapped(frames, found, np.eye(length))
    return replaced, {}
