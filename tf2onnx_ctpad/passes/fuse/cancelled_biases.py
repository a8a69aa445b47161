"""Dropping a bias that the normalisation behind it subtracts again.

InstanceNormalization(Conv(x, w, b))  ->  InstanceNormalization(Conv(x, w))
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, apply_rules, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.fuse.offsets import Axes, ignored_offsets
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import Kind

Ignored = Callable[[Scope], dict[str, Axes]]


def drop_cancelled_biases(root: Scope, job: Job) -> None:
    apply_rules(root, [drop_cancelled_bias, drop_cancelled_offset], ignored=functools.cache(ignored_offsets))


@rule(P[Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION]("x", "w", P.constant("b")))
def drop_cancelled_bias(op: Ops, node: Node, x: Value, w: Value, b: Value, ignored: Ignored) -> str | None:
    """Zeros stay, since our op carries them on purpose."""
    axes = ignored(node.scope).get(node.output)
    is_cancelled = axes and 1 not in axes and (bias := b.constant) is not None and bias.any()
    return op.like(node.proto, [x, w], name=node.name) if is_cancelled else None


@rule(P.Add("x", P.constant("b")))
def drop_cancelled_offset(node: Node, x: Value, b: Value, ignored: Ignored) -> str | None:
    axes = ignored(node.scope).get(node.output)
    if not axes or b.rank > x.rank:
        return None
    sizes = {axis % x.rank: b.size(axis) for axis in range(-b.rank, 0)}
    return x if all(size == 1 or (axis not in axes and size == x.size(axis)) for axis, size in sizes.items()) else None
