"""Keeping data on the GPU where the CUDA provider would take its node for shape arithmetic.

The provider leaves a node on the CPU if each of its inputs is computed from Shape, is a small constant, or is an input
of the graph. It does not look at that input's size, so a whole layer can end up there.

    Mul(x, f(Shape(x)))  ->  Mul(Concat(x), f(Shape(x))), where x is an input of the graph
"""

from __future__ import annotations

import math

from onnx import TensorProto

from tf2onnx_ctpad.ir.nodes import edited, is_kind, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import PRODUCTS, SHAPE_OPS, Kind

SMALL = 100  # The provider calls a constant of up to this many elements small.


def keep_data_on_the_gpu(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        on_host: set[str] = set()
        for node in scope.nodes:
            names = list(filter(None, node.input))
            if is_kind(node, *SHAPE_OPS):
                on_host.update(node.output)
            elif not on_host.isdisjoint(names) and all(
                name in on_host or _is_input_or_small_constant(scope, name) for name in names
            ):
                data = next((name for name in names if _is_fed_data(scope, name)), None)
                if data is None:
                    on_host.update(node.output)
                elif is_kind(node, *PRODUCTS, Kind.ELEMENTWISE):
                    build = scope.builder(label(node))
                    copy = build.op("Concat", data, axis=0)  # This is the cheapest node that no optimiser removes.
                    scope.replace(node, [*build.nodes, edited(node, [copy if n == data else n for n in node.input])])


def _is_input_or_small_constant(scope: Scope, name: str) -> bool:
    if scope.producer(name) is not None and not is_op(scope.producer(name), "Constant"):
        return False
    return name in scope.inputs or math.prod(size or 1 for size in scope.shape(name) or ()) <= SMALL


def _is_fed_data(scope: Scope, name: str) -> bool:
    return name in scope.inputs and scope.dtype(name) == TensorProto.FLOAT and len(scope.shape(name) or ()) > 1
