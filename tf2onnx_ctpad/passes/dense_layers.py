"""Folding a scalar into the weights of the dense layer that it scales, such as attention's query.

MatMul(Transpose(Reshape(x @ w + b)), k) * s  ->  MatMul(Transpose(Reshape(x @ (w * s) + b * s)), k)
"""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.nodes import edited, is_kind, is_op, label
from tf2onnx_ctpad.ir.operands import filling
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import RESHAPING, Kind

_LARGEST_SCALE = 1e3  # Within this and its reciprocal, weights keep their digits in float16 too.


def fold_scales(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if is_op(node, "Mul", "Div") and scope.dtype(node.output[0]) == TensorProto.FLOAT:
            data, other = sorted(node.input, key=scope.is_stored) if is_op(node, "Mul") else node.input
            number = filling(scope, other) if scope.is_stored(other) and scope.shape(other) == () else None
            if number and 1 / _LARGEST_SCALE <= abs(number) <= _LARGEST_SCALE:
                _fold(scope, node, data, number if is_op(node, "Mul") else 1 / number)


def _fold(scope: Scope, node: NodeProto, data: str, scale: float) -> None:
    carriers = _carriers(scope, data)
    if not carriers or any(map(scope.is_replaced, carriers)):
        return
    for carrier in carriers:
        build = scope.builder(label(carrier))
        values = [scope.constant(name) for name in carrier.input]
        inputs = [
            name if value is None else scope.store(build, name, (value * scale).astype(value.dtype))
            for name, value in zip(carrier.input, values, strict=True)
        ]
        scope.replace(carrier, [*build.nodes, edited(carrier, inputs)])
    scope.bypass(node, data)


def _carriers(scope: Scope, name: str, depth: int = 8) -> list[NodeProto] | None:
    """Return the nodes whose constants, scaled, scale the tensor `name` and nothing else."""
    node = scope.producer(name) if depth and scope.sole_consumer(name) else None
    if node is None:
        return None
    if is_kind(node, *RESHAPING, Kind.TRANSPOSE):
        return _carriers(scope, node.input[0], depth - 1)
    if not is_op(node, "MatMul", "Add"):
        return None
    operands = [operand for operand in node.input if not scope.is_stored(operand)]
    earlier = next(filter(None, (_carriers(scope, operand, depth - 1) for operand in operands)), None)
    if is_op(node, "MatMul"):
        return [node] if len(operands) == 1 else earlier
    return [node, *earlier] if len(operands) == 1 and earlier else None
