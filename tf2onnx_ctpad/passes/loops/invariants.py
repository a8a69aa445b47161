"""Taking out of a Loop all that is the same in every iteration.

    Loop(, 0 < n, i=0, w, h) { i + 1 < n, i + 1, w, f(Transpose(w), h) }  ->  Loop(n, , h) { f(transposed w, h) }

TensorFlow passes weights and limits as variables, and counts by itself. With a trip count in place of its condition,
no size has to be copied to the GPU.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.build import TO_THE_END
from tf2onnx_ctpad.ir.loops import Loop, Variable, loops_in
from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op, label, renamed
from tf2onnx_ctpad.ir.operands import integers
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.expressions import ONE, UNLIMITED, ZERO, Size, is_at_most
from tf2onnx_ctpad.shapes.traits import RESHAPING, SHAPE_OPS, Kind

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_HARMLESS = (*SHAPE_OPS, Kind.ELEMENTWISE, Kind.TRANSPOSE, Kind.UNSQUEEZE, Kind.FILL, Kind.SLICE, Kind.CONCAT)


def simplify_loops(root: Scope, job: Job) -> None:
    for loop in loops_in(root):
        if nodes := _without_idle_variables(loop) or _with_invariants_outside(loop) or _with_a_trip_count(loop):
            loop.outer.replace(loop.node, nodes)
        else:
            for node in loop.nodes:
                _gather_the_step(loop, node)


def _without_idle_variables(loop: Loop) -> list[NodeProto] | None:
    """Drop the variables that never change or that only count, and the scan outputs that nothing reads."""
    inner, outer = loop.body.builder(label(loop.node)), loop.outer.builder(label(loop.node))
    kept = []
    for variable in loop.variables:
        if _origin(loop.body, variable.following.name) == variable.current.name:
            inner.op("Identity", variable.first)
            inner.finish(variable.current.name)
            if loop.outer.is_read(variable.last):
                outer.op("Identity", variable.first)
                outer.finish(variable.last)
        elif _is_counter(loop, variable) and not loop.outer.is_read(variable.last):
            inner.cast(loop.iteration, loop.body.dtype(variable.current.name))
            inner.finish(variable.current.name)
        else:
            kept.append(variable)
    scans = [item for item in loop.scan_outputs if loop.outer.is_read(item.stacked)]
    if len(kept) + len(scans) in (0, len(loop.node.output)) or (not kept and loop.outer.opset < 11):
        return None
    return [
        *outer.nodes,
        replace(loop, variables=kept, scan_outputs=scans, nodes=[*inner.nodes, *loop.nodes]).as_node(),
    ]


def _origin(scope: Scope, name: str) -> str:
    while (node := scope.producer(name)) is not None and is_op(node, "Identity"):
        name = node.input[0]
    return name


def _is_counter(loop: Loop, variable: Variable) -> bool:
    names = (variable.current.name, variable.following.name)
    current, following = (loop.body.sizes.scalar(name) for name in names)
    are_scalars = loop.body.shape(loop.iteration) == loop.outer.shape(variable.first) == ()
    return (
        are_scalars and loop.outer.sizes.scalar(variable.first) == ZERO and bool(current and following == current + 1)
    )


def _with_invariants_outside(loop: Loop) -> list[NodeProto] | None:
    """Move the weights out of the body, and the nodes that read nothing but what is outside."""
    body = loop.body
    moved: dict[str, NodeProto] = {}
    for node in loop.nodes:
        is_invariant = all(name in moved or loop.is_invariant(name) for name in node.input if name)
        if node.input and is_invariant and body.outputs.isdisjoint(node.output) and _cannot_fail(body, node):
            moved |= dict.fromkeys(node.output, node)
    nodes = [node for node in loop.nodes if not moved.keys().isdisjoint(node.output)]
    stored = {tensor.name: tensor for tensor in loop.graph.initializer}
    stored |= {node.output[0]: attribute(node, "value") for node in loop.nodes if is_op(node, "Constant")}
    if any(stored.get(name, name) is None for node in nodes for name in node.input):
        return None

    # Small operands stay inside too, where shape inference can read them. So the nodes that move get copies.
    weights = {
        name
        for name, tensor in stored.items()
        if tensor and tensor.data_type in _FLOATS and np.prod(tensor.dims) > 1 and name not in body.outputs
    }
    if not nodes and not weights:
        return None
    names = {name: body.names.fresh(name) for name in (*moved, *stored)}  # Another subgraph may use the same names.
    needed = weights | {name for node in nodes for name in node.input if name in stored}
    before = [helper.make_node("Constant", [], [names[name]], value=stored[name]) for name in sorted(needed)]
    before += [renamed(node, names) for node in nodes]
    for node in before:
        node.name = node.output[0]
    gone = {name: names[name] for name in (*moved, *weights)}
    remaining = [renamed(node, gone) for node in loop.nodes if gone.keys().isdisjoint(node.output)]
    return [*before, replace(loop, nodes=remaining).as_node()]


def _cannot_fail(body: Scope, node: NodeProto) -> bool:
    """Return whether the node may also run before a loop that has no iteration, as when its sequence is empty."""
    if is_op(node, "Div", "Mod") and body.dtype(node.output[0]) not in _FLOATS:
        return False
    shape = body.shape(node.input[0])
    has_fixed_sizes = shape is not None and all(shape) and all(map(body.is_stored, node.input[1:]))
    return is_kind(node, *_HARMLESS) or (has_fixed_sizes and is_kind(node, *RESHAPING, Kind.SPLIT, Kind.GATHER))


def _comparisons(scope: Scope, condition: str) -> list[tuple[Size, str]] | None:
    """Return `a` and `b` of each `a < b` in a condition that is the And of those, or None for any other condition."""
    if scope.sizes.scalar(condition) == ONE:
        return []
    node = scope.producer(_origin(scope, condition))
    if node is not None and is_op(node, "And"):
        left, right = (_comparisons(scope, name) for name in node.input)
        return None if left is None or right is None else left + right
    if node is None or not is_op(node, "Less", "Greater"):
        return None
    operands = node.input if is_op(node, "Less") else node.input[::-1]
    smaller, larger = (_before_cast_to_float(scope, name) for name in operands)
    value = scope.sizes.scalar(smaller)
    return None if value is None or scope.sizes.scalar(larger) is None else [(value, larger)]


def _before_cast_to_float(scope: Scope, name: str) -> str:
    """tf2onnx compares integers as floats, which is the same for fewer than 16 million iterations."""
    node = scope.producer(name)
    is_cast = node is not None and is_op(node, "Cast") and attribute(node, "to") == TensorProto.FLOAT
    return node.input[0] if node is not None and is_cast else name


def _with_a_trip_count(loop: Loop) -> list[NodeProto] | None:
    """Replace a condition that only compares the iteration with one limit."""
    if not loop.first_condition:
        return None
    iteration = loop.body.sizes.scalar(loop.iteration)
    first, later = _comparisons(loop.outer, loop.first_condition), _comparisons(loop.body, loop.next_condition.name)
    if iteration is None or first is None or later is None or not all(loop.is_invariant(name) for _, name in later):
        return None
    source = next((name for value, name in later if value == iteration + 1), loop.trip_count)
    limit = loop.body.sizes.scalar(source) if source else None
    most = loop.outer.sizes.scalar(loop.trip_count) if loop.trip_count else Size(TO_THE_END)
    if limit is None or most is None or not (most == Size(TO_THE_END) or is_at_most(limit, most)):
        return None
    are_tests_of_it = all(value == ZERO and loop.outer.sizes.scalar(name) == limit for value, name in first) and all(
        value in (iteration, iteration + 1) and loop.body.sizes.scalar(name) == limit for value, name in later
    )
    is_do_while = not first and most != limit and (limit.value or 0) < 1  # It runs once whatever the limit.
    if not are_tests_of_it or is_do_while or loop.body.consumers(loop.graph.input[1].name):
        return None
    inner, outer = loop.body.builder(label(loop.node)), loop.outer.builder(label(loop.node))
    trips = outer.as_int64(source) if limit.value is None else outer.number(limit.value, TensorProto.INT64)
    always = helper.make_tensor_value_info(inner.constant(np.array(True)), TensorProto.BOOL, [])
    counted = replace(
        loop, trip_count=trips, first_condition="", next_condition=always, nodes=[*inner.nodes, *loop.nodes]
    )
    return [*outer.nodes, counted.as_node()]


def _gather_the_step(loop: Loop, squeeze: NodeProto) -> None:
    """Squeeze(Slice(x, i))  ->  Gather(x, i). The iteration is on the GPU, and a Slice would want it copied back."""
    body = loop.body
    cut = body.producer(squeeze.input[0]) if is_op(squeeze, "Squeeze") and body.opset >= 11 else None
    if cut is None or not is_op(cut, "Slice") or len(cut.input) < 5 or loop.is_invariant(cut.input[1]):
        return
    ends, axes, steps = (integers(body, cut, "", index) or [] for index in (2, 3, 4))
    index = body.sizes.scalar(cut.input[1])
    takes_one = len(axes) == 1 and min(ends + steps, default=0) >= UNLIMITED and len(ends + steps) == 2
    if takes_one and axes == integers(body, squeeze, "axes", 1) and index is not None and not index.is_from_shapes:
        build = body.builder(label(squeeze))
        is_plain = index == body.sizes.scalar(loop.iteration) and body.shape(loop.iteration) == ()
        build.op("Gather", cut.input[0], loop.iteration if is_plain else build.squeeze(cut.input[1], [0]), axis=axes[0])
        body.replace(squeeze, build.finish(squeeze.output[0]))
