"""Reading a node as a scale and a shift for each channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.ir.values import Node, Value

STEPS = ("Add", "Sub", "Mul", "Div", "BatchNormalization")


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, for each channel."""

    scale: Array
    shift: Array

    def then(self, step: Affine) -> Affine:
        with np.errstate(all="ignore"):  # A result that is not finite is refused where it would be stored.
            return Affine(self.scale * step.scale, self.shift * step.scale + step.shift)


def affine_step(node: Node, x: Value, channels: int, rank: int, axis: int) -> Affine | None:
    """Return what `node` does to `x`, if that is the same at every position of each channel."""
    if not node.is_op(*STEPS):
        return None
    is_first = node.input(0) == x
    if node.is_op("BatchNormalization"):
        return _batch_normalization(node, channels) if is_first and axis == 1 else None
    other = node.input(int(is_first))
    if not other.is_constant or other.rank > rank:
        return None
    sizes = [1] * (rank - other.rank) + [other.size(index) for index in range(other.rank)]
    if sizes.pop(axis) not in (1, channels) or set(sizes) != {1} or (constant := other.constant) is None:
        return None
    operand, one, zero = constant.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
    if node.is_op("Div"):
        return Affine(1 / operand, zero) if is_first and operand.all() else None
    if node.is_op("Sub"):
        return Affine(one, -operand) if is_first else Affine(-one, operand)
    return Affine(one, operand) if node.is_op("Add") else Affine(operand, zero)


def _batch_normalization(node: Node, channels: int) -> Affine | None:
    constants = (value.constant for value in node.inputs[1:])
    operands = [value.astype(np.float64) for value in constants if value is not None and value.shape == (channels,)]
    if len(operands) != 4 or any(node.outputs[1:]) or node.attribute("training_mode", 0):
        return None
    gamma, beta, mean, variance = operands
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return Affine(scale, beta - mean * scale)
