"""Which offsets a model ignores, because a normalisation further on subtracts a mean.

An offset is any tensor that is added to a value. It is ignored if it is the same all along the axes of that mean.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op
from tf2onnx_ctpad.ir.operands import filling
from tf2onnx_ctpad.ir.patterns import P, match
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Value
from tf2onnx_ctpad.shapes.traits import SHAPE_OPS

Axes = frozenset[int]
_CENTRING = P.Sub("x", P["ReduceMean", "MatMul"]("x").named("mean"))


def ignored_offsets(scope: Scope) -> dict[str, Axes]:
    """Return, for each value that has them, the axes along which an offset must be constant to change no output.

    Only floats count. An integer may be a Slice's bound, and its mean is rounded.
    """
    found: dict[str, Axes] = {}
    if not any(is_op(node, "Sub", *_NORMALISATIONS) for node in scope.nodes):
        return found
    for node in reversed(scope.nodes):
        for name in node.output[:1]:
            rank = len(scope.shape(name) or ())
            needs = [_ignored_by(scope, reader, name, rank, found) for reader in scope.consumers(name) if rank]
            is_float = scope.dtype(name) in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
            if is_float and needs and None not in needs and name not in scope.outputs:
                found[name] = frozenset().union(*filter(None, needs))
    return found


def centring_axes(scope: Scope, node: NodeProto | None) -> Axes | None:
    """Return the axes of the mean, if `node` is `x - mean(x)` and nothing else reads that mean.

    Where the rank is not known, they may count from the end.
    """
    found = node and match(_CENTRING, Value(scope, node.output[0])) if is_op(node, "Sub") else None
    if not found or not found["mean"].output.sole_user:
        return None
    x, mean = found["x"], found["mean"]
    if mean.is_op("ReduceMean"):
        axes = (mean.integers("axes", 1) or ()) if mean.attribute("keepdims", 1) else ()
        return frozenset(axis % x.rank if x.rank else axis for axis in axes) or None
    count, weight = x.size(-1), filling(scope, mean.input(1))
    is_mean = count and scope.shape(mean.input(1)) == (count, 1) and weight and abs(weight * count - 1) < 2**-23
    return frozenset([x.rank - 1]) if is_mean else None


_NORMALISATIONS = ("InstanceNormalization", "LayerNormalization")


def _ignored_by(scope: Scope, reader: NodeProto, name: str, rank: int, found: Mapping[str, Axes]) -> Axes | None:
    if is_kind(reader, *SHAPE_OPS):
        return frozenset()
    if any(reader.output[1:]):  # The other results may hold the mean.
        return None
    if is_op(reader, *_NORMALISATIONS):
        first = 2 if reader.op_type == "InstanceNormalization" else attribute(reader, "axis", -1) % rank
        return None if name in reader.input[1:] else frozenset(range(first, rank))
    for centring in (reader, scope.sole_consumer(reader.output[0])):
        if centring is not None and centring.input[:1] == [name] and (axes := centring_axes(scope, centring)):
            return axes
    later = found.get(reader.output[0])
    if later is None or len(scope.shape(reader.output[0]) or ()) != rank:
        return None
    if is_op(reader, "Transpose") and (perm := attribute(reader, "perm")):
        return frozenset(perm[axis] for axis in later)
    return later if _passes_offsets_on(reader, rank, later) else None


def _passes_offsets_on(node: NodeProto, rank: int, axes: Axes) -> bool:
    """Return whether an offset of an input that is constant along `axes` gives such an offset of the result."""
    if is_op(node, "Concat"):
        return attribute(node, "axis") % rank not in axes
    if is_op(node, "MaxPool"):
        return axes >= set(range(2, rank))
    return is_op(node, "Add", "Identity", "Slice")
