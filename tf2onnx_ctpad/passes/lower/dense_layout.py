"""Saving the Transpose with which a generator opens, by reordering the columns of the Dense before it.

Transpose(Reshape(MatMul(z, w), [-1, h, w, c]))  ->  Reshape(MatMul(z, reordered w), [-1, c, h, w])
"""

from __future__ import annotations

import functools
import math

import numpy as np

from tf2onnx_ctpad.ir.nodes import (
    Array,
    channels_first,
    channels_last,
)
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, apply_rules, known, require, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.job import Lowering
from tf2onnx_ctpad.passes.layout.views import View
from tf2onnx_ctpad.passes.lower.channels_last import Held, held_channels_last, stays_channels_last
from tf2onnx_ctpad.shapes.traits import Kind


def absorb_transposes(root: Scope, job: Lowering) -> None:
    # With the channels last, the provider cancels a Transpose to channels first, and adds one if there is none.
    apply_rules(root, [absorb_transpose], is_cancelled=stays_channels_last(root, job))


def open_channels_last(root: Scope, job: Lowering) -> None:
    """The reverse, for a file from which that Transpose is gone."""
    if stays_channels_last(root, job):
        apply_rules(root, [reshape_to_channels_last], held=functools.cache(held_channels_last))


@rule(P.Transpose("x"))
def absorb_transpose(op: Ops, node: Node, x: Value, is_cancelled: bool) -> str | None:
    perm = node.attribute("perm", [])
    after, reshape = _trace(x)
    if perm[:1] != [0] or not reshape or not reshape.is_op("Reshape") or not (layers := _dense_before(reshape)):
        return None
    require(not is_cancelled or perm != channels_first(len(perm)), "the CUDA provider cancels it")
    op.set_constants(reshape, {1: _reorder_columns(op, layers, reshape, perm)})
    permuted = View("", tuple(int(axis) for axis in np.argsort(perm)))
    for step in after:
        moved = {index: permuted.to_base(value) for index, value in _vectors(step).items()}
        op.set_constants(step, {index: known(value, "an operand's layout") for index, value in moved.items()})
    for step in (reshape, *after):
        node.scope.forget_shape(step.output)
    return x


@rule(P.Reshape("x"))
def reshape_to_channels_last(op: Ops, node: Node, x: Value, held: Held) -> str | None:
    rank = node.output.rank
    if node.output not in held(node.scope) or rank < 3 or not (layers := _dense_before(node)):
        return None
    target = op.constant(_reorder_columns(op, layers, node, channels_last(rank)))
    return op.transpose(op.like(node.proto, [x, target]), channels_first(rank))


def _dense_before(reshape: Node) -> list[Node]:
    """Return the dense layer that feeds a Reshape, and then the elementwise ops between them."""
    between, dense = _trace(reshape.input(0))
    is_dense = dense and dense.is_kind(Kind.MATRIX_PRODUCT) and not dense.attribute("transB", 0)
    return [dense, *between] if dense and is_dense and all(own.is_constant for own in dense.inputs[1:] if own) else []


def _reorder_columns(op: Ops, layers: list[Node], reshape: Node, perm: list[int]) -> Array:
    """Make `layers` give their columns so that the Reshape's result is transposed. Return its new target."""
    target, weights = known(reshape.input(1).constant, "the Reshape's target"), layers[0].input(1)
    sizes = [int(size) for size in target[1:]]
    require(len(target) == len(perm) and min(sizes, default=0) > 0, "the Reshape's sizes are not all given")
    require(weights.rank == 2 and math.prod(sizes) == weights.size(1), "the Reshape does not only split the columns")
    columns = np.arange(math.prod(sizes)).reshape(1, *sizes).transpose(perm).ravel()
    for layer in layers:
        values = {index: value for index, value in _vectors(layer).items() if index or layer is not layers[0]}
        require(all(value.ndim <= 2 for value in values.values()), "an operand adds axes")
        require(all(value.shape[-1] in (1, len(columns)) for value in values.values()), "an operand adds columns")
        op.set_constants(layer, {index: own[..., columns] for index, own in values.items() if own.shape[-1] > 1})
    return np.asarray(target[perm])


def _vectors(node: Node) -> dict[int, Array]:
    """Return the constant inputs that have more than one element, by their position."""
    values = {
        index: known(value.constant, "an operand") for index, value in enumerate(node.inputs) if value.is_constant
    }
    return {index: value for index, value in values.items() if value.size > 1}


def _trace(value: Value) -> tuple[list[Node], Node | None]:
    """Walk up through elementwise ops with constant operands. Return them, and the node above them."""
    passed: list[Node] = []
    while value.sole_user and (producer := value.producer):
        if not producer.is_kind(Kind.ELEMENTWISE):
            return passed, producer
        variables = [own for own in producer.inputs if own and not own.is_constant]
        if len(variables) != 1:
            break
        passed.append(producer)
        value = variables[0]
    return [], None
