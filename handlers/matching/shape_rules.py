"""The sizes of an op's result, from those of its inputs. A size that is not proved is None."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf2onnx_ctpad.symbolic.expressions import Linear, product_of
from tf2onnx_ctpad_handlers import Node

Sizes = Sequence[Linear | None]
ONE = Linear(1)


@dataclass(frozen=True)
class Operands:
    """Questions about a node's inputs, by position. They raise where there is no answer."""

    shape: Callable[[int], list[Linear]]
    values: Callable[[int], list[Linear]]
    integers: Callable[[int], list[int]]


def derive(node: Node, operands: Operands) -> Sizes | None:
    # A node that is to be skipped is ONNX's already, and only some ops mean the same in both.
    rule = _IN_BOTH.get(node.type) or (None if node.need_skip() else _IN_TENSORFLOW.get(node.type))
    return rule(node, operands) if rule else None


def _unchanged(node: Node, operands: Operands) -> Sizes:
    return operands.shape(0)


def _broadcast(node: Node, operands: Operands) -> Sizes:
    pairs = itertools.zip_longest(reversed(operands.shape(0)), reversed(operands.shape(1)), fillvalue=ONE)
    return [left if right in (left, ONE) else right if left == ONE else None for left, right in pairs][::-1]


def _transpose(node: Node, operands: Operands) -> Sizes:
    shape = operands.shape(0)
    return [shape[axis] for axis in node.get_attr_value("perm") or operands.integers(1)]


def _expand(node: Node, operands: Operands) -> Sizes:
    shape = operands.shape(0)
    shape.insert(operands.integers(1)[0] % (len(shape) + 1), ONE)
    return shape


def _squeeze(node: Node, operands: Operands) -> Sizes | None:
    shape = operands.shape(0)
    removed = {axis % len(shape) for axis in node.get_attr_value("squeeze_dims") or ()}
    return [size for axis, size in enumerate(shape) if axis not in removed] if removed else None


def _reshape(node: Node, operands: Operands) -> Sizes:
    target = operands.values(1)
    sizes = [size if size.is_made_of_sizes else None for size in target]
    if Linear(-1) in target and sizes.count(None) == 1:
        rest = operands.shape(0)
        divisors = []
        for size in filter(None, sizes):
            if size in rest:
                rest.remove(size)
            else:
                divisors.append(size)
        sizes[sizes.index(None)] = product_of(rest).over(product_of(divisors))
    return sizes


def _tile(node: Node, operands: Operands) -> Sizes:
    return [size * count for size, count in zip(operands.shape(0), operands.values(1), strict=False)]


def _reduction(node: Node, operands: Operands) -> Sizes:
    shape = operands.shape(0)
    reduced = {axis % max(len(shape), 1) for axis in operands.integers(1)}
    if node.get_attr_value("keep_dims", 0):
        return [ONE if axis in reduced else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in reduced]


def _convolution(node: Node, operands: Operands) -> Sizes:
    shape = operands.shape(0)
    channels = 1 if node.data_format.startswith("NC") else len(shape) - 1
    strides = node.get_attr_value("strides") if node.get_attr_value("padding") == b"SAME" else None
    kept = [axis == 0 or (strides and axis != channels and strides[axis] == 1) for axis in range(len(shape))]
    return [size if is_kept else None for size, is_kept in zip(shape, kept, strict=True)]


def _requested(node: Node, operands: Operands) -> Sizes:
    return [size if size.is_made_of_sizes else None for size in operands.values(0)]


def _product(node: Node, operands: Operands) -> Sizes | None:
    left, right = operands.shape(0), operands.shape(1)
    rows = left[node.get_attr_value("transpose_a", 0)]
    return [rows, right[1 - node.get_attr_value("transpose_b", 0)]] if len(left) == len(right) == 2 else None


def _split(node: Node, operands: Operands) -> Sizes:
    shape = operands.shape(1)
    axis = operands.integers(0)[0] % len(shape)
    return [*shape[:axis], shape[axis].over(Linear(len(node.output))), *shape[axis + 1 :]]


def _pad(node: Node, operands: Operands) -> Sizes:
    widths = operands.values(1)
    return [size + widths[2 * axis] + widths[2 * axis + 1] for axis, size in enumerate(operands.shape(0))]


Rule = Callable[[Node, Operands], Sizes | None]
_IN_BOTH: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "StopGradient", "Cast", "BiasAdd", "OnesLike", "ZerosLike"), _unchanged),
    **dict.fromkeys(("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh"), _unchanged),
    **dict.fromkeys(("Neg", "Square", "Sqrt", "Rsqrt", "Reciprocal", "FusedBatchNormV3"), _unchanged),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "TFL_QUANTIZE", "TFL_DEQUANTIZE"), _unchanged),
    **dict.fromkeys(("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxArgs"), _unchanged),
    **dict.fromkeys(("Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "Pow", "SquaredDifference"), _broadcast),
    "Maximum": _broadcast,
    "Transpose": _transpose,
}
_IN_TENSORFLOW: dict[str, Rule] = {
    "ExpandDims": _expand,
    "Squeeze": _squeeze,
    "Reshape": _reshape,
    "Tile": _tile,
    "Split": _split,
    "MatMul": _product,
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _requested),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    "Fill": lambda node, operands: operands.values(0),
    "BroadcastTo": lambda node, operands: operands.values(1),
    **dict.fromkeys(("Mean", "Sum"), _reduction),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _convolution),
}
