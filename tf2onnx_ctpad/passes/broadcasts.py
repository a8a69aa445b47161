"""Leaving it to an elementwise op to broadcast its operand.

Where(mask, x, ConstantOfShape(Shape(x)))  ->  Where(mask, x, 0)
Add(x, Expand(bias, Shape(x)))             ->  Add(x, bias)
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, numpy_helper

from tf2onnx_ctpad.ir.nodes import attribute, edited, is_kind, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.shape_rules import broadcast_shapes
from tf2onnx_ctpad.shapes.traits import Kind

_BROADCASTING_ONE_WAY = ("PRelu", "Clip")


def drop_needless_broadcasts(root: Scope, job: Job) -> None:
    for scope, node in root.walk():
        if len(node.input) > 1 and is_kind(node, Kind.ELEMENTWISE) and not is_op(node, *_BROADCASTING_ONE_WAY):
            for index, name in enumerate(node.input):
                if is_op(scope.producer(name), "ConstantOfShape", "Expand") and _drop(scope, node, index):
                    break


def _drop(scope: Scope, node: NodeProto, index: int) -> bool:
    """Take the operand as it was before it was broadcast, if the result is proved to keep its shape."""
    source = scope.producer(node.input[index])
    assert source is not None
    shapes = [scope.sizes.shape(name) for name in node.input]
    shapes[index] = scope.sizes.shape(source.input[0]) if is_op(source, "Expand") else []
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or broadcast_shapes(*known) != scope.sizes.shape(node.output[0]):
        return False
    build, inputs = scope.builder(label(node)), list(node.input)
    if is_op(source, "Expand"):
        inputs[index] = source.input[0]
    else:
        value = attribute(source, "value")
        inputs[index] = build.constant(numpy_helper.to_array(value).reshape(()) if value else np.zeros((), np.float32))
    scope.replace(node, [*build.nodes, edited(node, inputs)])
    return True
