"""Moving layout nodes onto the integers, since runtimes fuse an op only with a DequantizeLinear right before it.

Transpose(DequantizeLinear(q))  ->  DequantizeLinear(Transpose(q))
"""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad.ir.nodes import edited, is_kind, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import LAYOUT


def transpose_before_dequantizing(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        for node in scope.nodes:
            if not is_op(node, "DequantizeLinear") or scope.shape(node.input[1]) not in ((), (1,)):
                continue
            if scope.dtype(node.input[0]) not in (TensorProto.INT8, TensorProto.UINT8):
                continue  # The layout ops lack kernels for 4-bit integers and 8-bit floats.
            chain = [node]
            while (follower := scope.sole_consumer(chain[-1].output[0])) is not None and is_kind(follower, *LAYOUT):
                chain.append(follower)
            if len(chain) > 1:
                build = scope.builder(label(node))
                value = node.input[0]
                for step in chain[1:]:
                    value = build.like(step, [value, *step.input[1:]])
                    scope.replace(step, [])
                scope.replace(node, [])
                scope.replace(chain[-1], [*build.nodes, edited(node, [value, *node.input[1:]], chain[-1].output)])
