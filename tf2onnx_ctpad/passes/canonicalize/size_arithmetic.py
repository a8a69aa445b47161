"""Simplifying the nodes that compute sizes, by what their results are proved to be.

    Concat(Unsqueeze(Squeeze(Slice(Cast(Shape(y)))) * 2), ...)  ->  Gather(Shape(x), [1, 2]) * 2

A result that is constant becomes a constant, and a node that can do with constant operands gets them. What remains is
computed anew from the shapes of the inputs, or of tensors that were measured anyway, if that takes fewer nodes.
Measuring any other tensor would give it a second reader, and so keep runtimes from fusing the node behind it.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.nodes import is_kind, is_op, label, reads
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.canonicalize.constant_operands import with_constant_operands
from tf2onnx_ctpad.passes.canonicalize.size_formulas import Formula, FormulaFinder
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.expressions import Size
from tf2onnx_ctpad.shapes.traits import SHAPE_OPS


def simplify_size_arithmetic(root: Scope, job: Job) -> None:
    for scope in root.scopes():
        if scope.opset >= 9:  # Before that, a Constant cannot hold integers.
            _simplify(scope)


def _simplify(scope: Scope) -> None:
    arithmetic = _size_arithmetic(scope)
    if not arithmetic:
        return
    needed = set(scope.outputs)
    for node in scope.nodes:
        if not node.output or node.output[0] not in arithmetic:
            replacement = None if arithmetic.keys().isdisjoint(node.input) else with_constant_operands(scope, node)
            if replacement:
                scope.replace(node, replacement)
            needed.update(reads(replacement[-1] if replacement else node))
    results = [name for name, node in arithmetic.items() if name in needed]
    _recompute(scope, arithmetic, [name for name in results if not _fold(scope, arithmetic[name])])


def _size_arithmetic(scope: Scope) -> dict[str, NodeProto]:
    """Return the node behind each tensor that is computed from shapes and constants alone, in running order."""
    found: dict[str, NodeProto] = {}
    for node in scope.nodes:
        reads_constants = node.input and all(scope.is_stored(name) for name in node.input)
        if is_kind(node, *SHAPE_OPS) or reads_constants or not found.keys().isdisjoint(node.input):
            results = map(scope.sizes.values, node.output)
            if all(values is not None and all(size.is_from_shapes for size in values.ravel()) for values in results):
                found |= dict.fromkeys(node.output, node)
    return found


def _fold(scope: Scope, node: NodeProto) -> bool:
    """Replace the node by constants if all its results are constant, and return whether they are."""
    if any(scope.sizes.integers(name) is None for name in node.output):
        return False
    build = scope.builder(label(node))
    for name in node.output:
        dtype = helper.tensor_dtype_to_np_dtype(scope.dtype(name))
        build.constant(np.array(scope.sizes.integers(name), dtype).reshape(np.asarray(scope.sizes.values(name)).shape))
        build.finish(name)
    scope.replace(node, build.nodes)
    return True


def _recompute(scope: Scope, arithmetic: dict[str, NodeProto], results: list[str]) -> None:
    """Replace the nodes behind `results` by shorter formulas, if that leaves fewer nodes in all."""
    formulas = _shorter_formulas(scope, arithmetic, results)
    kept = _nodes_behind(arithmetic, [name for name in results if name not in formulas], formulas)
    new = set[Formula]().union(*(formula.nodes() for formula in formulas.values()))
    casts = sum(scope.dtype(name) != TensorProto.INT64 for name in formulas)
    if len(kept) + len(new) + casts >= len(_nodes_behind(arithmetic, results)):
        return
    made: dict[Formula, str] = {}
    for name, formula in formulas.items():
        build = scope.builder(label(arithmetic[name]))
        value = formula.emit(build, made)
        if scope.dtype(name) == TensorProto.INT64:
            build.op("Identity", value)  # Constant folding drops it.
        else:
            build.cast(value, scope.dtype(name))
        scope.replace(arithmetic[name], build.finish(name))


def _shorter_formulas(scope: Scope, arithmetic: dict[str, NodeProto], results: list[str]) -> dict[str, Formula]:
    shapes: dict[tuple[Size, ...], str] = {}
    free: set[Formula] = set()
    formulas = {}

    def offer(tensor: str) -> None:
        if shape := scope.sizes.shape(tensor):
            shapes.setdefault(tuple(shape), tensor)

    for tensor in sorted(scope.inputs):
        offer(tensor)
    wanted = set(results)
    for name, node in arithmetic.items():
        if is_kind(node, *SHAPE_OPS):
            offer(node.input[0])
        values = scope.sizes.values(name)
        if name not in wanted or len(node.output) > 1 or values is None or values.ndim > 1:
            continue
        formula = FormulaFinder(shapes, free, scope.opset, not values.ndim).find(list(values.ravel()))
        if formula is not None and len(formula.nodes() - free) <= len(_nodes_behind(arithmetic, [name])):
            formulas[name] = formula
            free |= formula.nodes()
    return formulas


def _nodes_behind(arithmetic: dict[str, NodeProto], names: Iterable[str], replaced: Iterable[str] = ()) -> set[int]:
    """Return the ids of the nodes that compute `names`, back to those that are `replaced`."""
    seen = set(replaced)
    pending = list(names)
    found = set()
    while pending:
        name = pending.pop()
        if name in arithmetic and name not in seen:
            seen.add(name)
            node = arithmetic[name]
            pending += node.input
            if not is_op(node, "Identity"):  # One stays where a subgraph reads it, whatever we put before it.
                found.add(id(node))
    return found
