"""float64 layers as one MatMul, since onnxruntime's CPU provider has no float64 convolution of any kind.

This is `subpixel` with its forward Conv written out. Casting to float32 instead would silently lose precision.
"""

from __future__ import annotations

import itertools

import numpy as np

from tf2onnx_ctpad.conv_transpose.geometry import Windows
from tf2onnx_ctpad.conv_transpose.layer import Layer
from tf2onnx_ctpad.conv_transpose.strategies.interface import EmittedLayer, Strategy
from tf2onnx_ctpad.conv_transpose.strategies.subpixel import forward_convolution, interleave
from tf2onnx_ctpad.ir.build import TO_THE_END, Builder


def emit(layer: Layer, windows: Windows, build: Builder) -> EmittedLayer:
    forward = forward_convolution(layer, windows)
    plans = forward.plans
    spatial = range(1, layer.rank + 1)
    # Channels go last here and not next to the MatMul, which onnxruntime 1.17 would fuse into an op without float64.
    value = build.transpose(layer.node.input[0], [0, *range(2, layer.rank + 2), 1])
    padded = build.pad(value, [0, *(p.pads.begin for p in plans), 0, 0, *(p.pads.end for p in plans), 0])
    shifted = []
    for tap in itertools.product(*(range(plan.kernel) for plan in plans)):
        ends = [index + 1 - plan.kernel or TO_THE_END for index, plan in zip(tap, plans, strict=True)]
        shifted.append(build.slice(padded, tap, ends, spatial))

    blocks = forward.weights.reshape(layer.group, -1, forward.weights.shape[1], len(shifted))
    matrix = np.einsum("goit,gh->tgiho", blocks, np.eye(layer.group)).reshape(-1, len(forward.weights))
    value = build.op("Concat", *shifted, axis=layer.rank + 1)
    value = build.op("MatMul", value, build.constant(matrix, "weights"))
    if forward.bias is not None:
        value = build.op("Add", value, build.constant(forward.bias))
    interleave(layer, forward, build, build.transpose(value, [0, layer.rank + 1, *spatial]))
    return EmittedLayer(tuple(plan.rest for plan in plans))


STRATEGY = Strategy("float64, written as a MatMul", emit)
