"""Algebraic simplification: dropping nodes that change nothing, or undo or repeat the work of the one before."""

from __future__ import annotations

import numpy as np
from onnx import numpy_helper

from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, known, require, rule
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.shapes.shape_rules import broadcast_shapes
from tf2onnx_ctpad.shapes.traits import RESHAPING, Kind


@rule(*(P[name](P[name].named("first")) for name in ("Relu", "Abs", "Floor", "Ceil", "Round")), shared=True)
def drop_repeated_op(first: Node) -> str:
    """Relu(Relu(x))  ->  Relu(x)"""
    return first.output


@rule(P["Add", "Sub", "Mul", "Div"]("x", P.scalar("other")))
def drop_neutral_operand(node: Node, x: Value, other: Value) -> str | None:
    """x * 1  ->  x. A vector of ones stays, since runtimes fuse a normalisation only with its scale."""
    return x if other.scalar == node.is_op("Mul", "Div") else None


@rule(P[RESHAPING](P[RESHAPING].named("before")), shared=True)
def drop_round_trip_of_reshapes(node: Node, before: Node | None) -> str | None:
    """Unsqueeze(Squeeze(x))  ->  x"""
    while before and before.is_kind(*RESHAPING):
        x = before.input(0)
        if x.shape is not None and x.shape == node.output.shape:
            return x
        before = x.producer
    return None


@rule(P.Concat(P.Split("x").named("split")), shared=True)
def drop_split_and_concat(node: Node, split: Node, x: Value) -> str:
    """Concat(Split(x))  ->  x"""
    require(split.outputs == node.inputs, "it joins other parts")
    require(x.rank and (split.attribute("axis", 0) - node.attribute("axis")) % x.rank == 0, "their axes differ")
    return x


@rule(P.Gather("x", P.Where(P.Less("i", "zero"), P.Add("i", "length"), "i")), opset=11, shared=True)
def drop_index_wrapping(op: Ops, node: Node, x: Value, i: Value, zero: Value, length: Value) -> str:
    """Gather(x, Where(i < 0, i + len(x), i))  ->  Gather(x, i). Keras 3 spells every lookup so."""
    sizes = node.scope.sizes
    require(zero.shape == length.shape == [] and sizes.integers(zero) == [0], "it tests for something else")
    size = known(x.shape, "the shape of its data")[node.attribute("axis", 0)]
    require(sizes.scalar(length) == size, "what it adds is not proved to be the axis' length")
    return op.like(node.proto, [x, i])


@rule(P[Kind.ELEMENTWISE])
def drop_needless_broadcast(op: Ops, node: Node) -> str | None:
    """Add(x, Expand(bias, Shape(x)))  ->  Add(x, bias), and likewise for a ConstantOfShape."""
    inputs = node.inputs
    for index, value in enumerate(inputs) if len(inputs) > 1 and not node.is_op("PRelu", "Clip") else ():
        source = value.producer
        if source and source.is_op("Expand", "ConstantOfShape") and _keeps_its_shape(node, index, source):
            return op.like(node.proto, [*inputs[:index], _unbroadcast(op, source), *inputs[index + 1 :]])
    return None


def _keeps_its_shape(node: Node, index: int, source: Node) -> bool:
    shapes = [value.shape for value in node.inputs]
    shapes[index] = source.input(0).shape if source.is_op("Expand") else []
    found = [shape for shape in shapes if shape is not None]
    return len(found) == len(shapes) and broadcast_shapes(*found) == node.output.shape


def _unbroadcast(op: Ops, source: Node) -> str:
    if source.is_op("Expand"):
        return source.input(0)
    filling = source.attribute("value")
    return op.constant(numpy_helper.to_array(filling).reshape(()) if filling else np.zeros((), np.float32))


RULES = [
    drop_repeated_op,
    drop_neutral_operand,
    drop_round_trip_of_reshapes,
    drop_split_and_concat,
    drop_index_wrapping,
    drop_needless_broadcast,
]
