"""What we need from the TensorFlow graph itself, before tf2onnx's reading of it loses that."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf2onnx_ctpad_handlers.patterns.layer_plan import SPATIAL_RANKS


def bfloat16_layers(graph: Any) -> set[str]:
    """tf2onnx silently reads bfloat16 as float16, whose range is far smaller."""
    return {op.name for op in graph.get_operations() if op.type in SPATIAL_RANKS and op.outputs[0].dtype == tf.bfloat16}


def rankless_inputs(graph: Any) -> dict[str, list[None] | None]:
    """Inputs of unknown rank, which tf2onnx takes for scalars, with the shape that a layer reading one implies."""
    shapes: dict[str, list[None] | None] = {}
    for op in graph.get_operations():
        if op.type == "Placeholder" and op.outputs[0].shape.rank is None:
            shapes.setdefault(op.outputs[0].name, None)
        if op.type in SPATIAL_RANKS and (data := op.inputs[2]).op.type == "Placeholder" and data.shape.rank is None:
            shapes[data.name] = [None] * (SPATIAL_RANKS[op.type] + 2)
    return shapes
