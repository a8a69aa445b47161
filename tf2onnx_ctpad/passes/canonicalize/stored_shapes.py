"""Shapes that a file stores, and that a runtime trusts even after an edit has made them wrong."""

from __future__ import annotations

from onnx import GraphProto, ValueInfoProto

from tf2onnx_ctpad.ir.inference import shape_of
from tf2onnx_ctpad.ir.nodes import Shape, keep_only
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Goal, Job


def correct_stored_shapes(root: Scope, job: Job) -> None:
    """Correct or drop stale shapes, which ONNX's checker would reject and a runtime might plan its memory by."""
    if job.respelled or job.goal is Goal.FIX_AND_FOLD or _has_stale_sizes(root):
        for scope in root.scopes():
            if isinstance(scope.body, GraphProto):
                _correct(scope, scope.body, job.was_misinferred)


def _has_stale_sizes(root: Scope) -> bool:
    """Return whether a size may be left from before an input's axis was freed. An optimiser would fold it in."""
    assert isinstance(root.body, GraphProto)
    is_dynamic = any(None in (shape_of(value.type) or ()) for value in root.body.input)
    return is_dynamic and any(_may_be_stale(root, value) for value in root.body.value_info)


def _may_be_stale(root: Scope, value: ValueInfoProto) -> bool:
    """A stored shape with a dynamic axis of its own was inferred after the edit."""
    return None not in (shape_of(value.type) or [None]) and None in (root.shape(value.name) or ())


def _correct(scope: Scope, graph: GraphProto, was_misinferred: bool) -> None:
    # Where sizes are dynamic, nothing shows a stored one to be wrong. A runtime does not need it.
    keep_only(graph.value_info, lambda value: _is_confirmed(scope, value))
    for value in graph.output:
        stored, inferred = shape_of(value.type), scope.shape(value.name)
        if scope.parent and not _is_confirmed(scope, value):
            value.type.tensor_type.ClearField("shape")
        elif stored is not None and inferred is not None and _contradict(stored, inferred):
            del value.type.tensor_type.shape.dim[:]
            for size in inferred:
                value.type.tensor_type.shape.dim.add(dim_value=size)
        elif was_misinferred and inferred is not None:
            for dim, size in zip(value.type.tensor_type.shape.dim[2:], inferred[2:], strict=False):
                if size is None:
                    dim.ClearField("dim_value")


def _is_confirmed(scope: Scope, value: ValueInfoProto) -> bool:
    stored, inferred = shape_of(value.type), scope.shape(value.name)
    if stored is None or inferred is None or len(stored) != len(inferred):
        return stored is None
    return all(size in (None, other) for size, other in zip(stored, inferred, strict=True))


def _contradict(first: Shape, second: Shape) -> bool:
    return len(first) != len(second) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(first, second, strict=True)
    )
