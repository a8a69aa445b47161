"""One-node ONNX models in every spelling of padding, as a seeded draw. It imports only onnx and NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from lab.cases.layer_space import Array


def random_array(shape: Sequence[int], seed: int = 0, dtype: Any = np.float32) -> Array:
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(dtype)


def make_model(
    nodes: Sequence[NodeProto],
    inputs: dict[str, Sequence[Any]],
    outputs: dict[str, int],
    constants: dict[str, Array],
    opset: int = 15,
    dtype: int = TensorProto.FLOAT,
) -> ModelProto:
    """`inputs` gives shapes, and `outputs` ranks."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, [None] * rank) for name, rank in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8 if opset < 19 else 10)


def layer_model(
    shape: Sequence[Any], weights: Array, bias: Array | None = None, opset: int = 15, **attributes: Any
) -> ModelProto:
    constants = {"w": weights} if bias is None else {"w": weights, "b": bias}
    node = helper.make_node("ConvTranspose", ["x", *constants], ["y"], "layer", **attributes)
    return make_model(
        [node], {"x": shape}, {"y": len(shape)}, constants, opset, helper.np_dtype_to_tensor_dtype(weights.dtype)
    )


def draw(seed: int, dynamic: bool | None = None) -> tuple[ModelProto, Array]:
    """A model that today's onnxruntime runs, and an input for it."""
    random = np.random.default_rng(seed)

    def pick(*options: Any) -> Any:
        return options[random.integers(len(options))]

    rank, groups = pick(1, 2, 2, 3), pick(1, 1, 2, 3)
    sizes, kernel, strides, dilations = (
        [pick(*options) for _ in range(rank)]
        for options in ((1, 2, 3, 4), (1, 2, 3, 3, 4, 5), (1, 2, 2, 3), (1, 1, 1, 2, 3))
    )
    strides = pick(strides, strides[:1] * rank)
    full = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(sizes, strides, kernel, dilations, strict=True)]
    attributes: dict[str, Any] = {"strides": strides, "dilations": dilations, "group": groups}
    if pick(True, False):
        attributes["kernel_shape"] = kernel
    if pick(True, False, False):
        attributes["output_padding"] = [pick(*range(stride)) for stride in strides]
    spelling = pick("pads", "pads", "symmetric", "VALID", "SAME_UPPER", "SAME_LOWER", "NOTSET")
    if spelling in ("pads", "symmetric"):
        begins = [pick(*range(min(4, (size + 1) // 2))) for size in full]
        attributes["pads"] = begins + (
            begins if spelling == "symmetric" else [pick(*range(min(4, (size + 1) // 2))) for size in full]
        )
    else:
        attributes["auto_pad"] = spelling
    if spelling == "NOTSET" or pick(True, *[False] * 4):
        attributes["output_shape"] = [
            pick(*range(max(size - 4, 1), size + s)) for size, s in zip(full, strides, strict=True)
        ]

    channels, per_group = groups * pick(1, 2, 3), pick(1, 2, 3)
    x = random_array([pick(1, 2), channels, *sizes], seed)
    weights = random_array([channels, per_group, *kernel], seed + 1)
    bias = pick(None, random_array([groups * per_group], seed + 2))
    drawn_dynamic, opset = pick(True, False), pick(7, 9, 10, 11, 13, 15, 18)
    is_dynamic = drawn_dynamic if dynamic is None else dynamic
    shape = ["n", channels, *"abc"[:rank]] if is_dynamic else x.shape
    return layer_model(shape, weights, bias, opset, **attributes), x
