"""Replacing a Loop that steps a recurrent cell along a sequence by ONNX's op for that cell.

    Loop(length, , h) { h = GRU cell(Gather(x, i), h) }  ->  GRU(x, W, R, B, , h)

cuDNN has only the usual activations, and only the GRU that resets after its product. The CUDA provider would run
any other on the CPU, so those stay loops.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.loops import Loop, Variable, loops_in
from tf2onnx_ctpad.ir.nodes import attribute, edited, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Goal, Job
from tf2onnx_ctpad.passes.loops.cell_equations import Cell, CellReader, NotACell, require
from tf2onnx_ctpad.shapes.expressions import ONE, Size


@dataclass(frozen=True)
class _Sequence:
    whole: str
    time_axis: int
    is_backwards: bool
    step: str  # This is the part of it that one iteration reads.
    batch: Size
    width: int


def replace_recurrent_loops(root: Scope, job: Job) -> None:
    for loop in loops_in(root):
        if loop.trip_count and not loop.first_condition and loop.body.sizes.integers(loop.next_condition.name) == [1]:
            for variables in itertools.permutations(loop.variables) if len(loop.variables) <= 2 else ():
                with suppress(NotACell):
                    loop.outer.replace(loop.node, _as_one_node(loop, list(variables), job.goal))
                    break


def _as_one_node(loop: Loop, variables: list[Variable], goal: Goal) -> list[NodeProto]:
    sequences = [found for node in loop.nodes if (found := _sequence_read_by(loop, node))]
    require(len(sequences) == 1 and variables and loop.outer.dtype(variables[0].first) == TensorProto.FLOAT)
    (x,) = sequences
    units = _units(loop, variables, x, goal)
    reader = CellReader(loop.body, x.step, x.width, units)
    names = [name for item in variables for name in (item.current.name, item.following.name)]
    if len(variables) == 2:
        cell = reader.lstm(*names)
    else:
        try:
            cell = reader.gru(*names)
        except NotACell:
            cell = reader.simple(*names)
    require(all(reader.is_same(item.step.name, names[1]) for item in loop.scan_outputs))
    return _emit(loop, variables, x, cell)


def _units(loop: Loop, variables: list[Variable], x: _Sequence, goal: Goal) -> int:
    """Return the states' width. The node needs their batch to be the sequence's, where the loop would broadcast a 1.

    In a conversion, a first state whose batch is not proved is broadcast before the node.
    """
    shapes = [loop.outer.sizes.shape(item.first) or [] for item in variables]
    require(all(len(shape) == 2 and shape[1].value and shape[1] == shapes[0][1] for shape in shapes))
    require(all((shape[0] == ONE) == (x.batch == ONE) for shape in shapes))
    require(goal is Goal.CONVERT or all(shape[0] == x.batch for shape in shapes))
    return shapes[0][1].constant


def _sequence_read_by(loop: Loop, node: NodeProto) -> _Sequence | None:
    """Return the sequence of which `node` gives one step, if the loop visits each of its steps in turn."""
    body = loop.body
    if not is_op(node, "Gather") or body.shape(node.input[1]) != () or body.defines(node.input[0]):
        return None
    shape, axis = body.sizes.shape(node.input[0]), attribute(node, "axis", 0)
    if shape is None or len(shape) != 3 or not shape[2].value or axis not in (0, 1):
        return None
    index, iteration, trips = map(body.sizes.scalar, (node.input[1], loop.iteration, loop.trip_count))
    if iteration is None or trips != shape[axis] or index not in (iteration, shape[axis] - iteration - 1):
        return None
    return _Sequence(node.input[0], axis, index != iteration, node.output[0], shape[1 - axis], shape[2].constant)


def _emit(loop: Loop, variables: list[Variable], x: _Sequence, cell: Cell) -> list[NodeProto]:
    build = loop.outer.builder(label(loop.node))
    units = len(cell.gates[0].bias)
    require(build.opset >= 10 or not x.is_backwards)
    sequence = build.flip(build.transpose(x.whole, [x.time_axis, 1 - x.time_axis, 2]), [0] * x.is_backwards)
    kernel, recurrent_kernel = (
        np.hstack([gate.matrix(name, rows) for gate in cell.gates]).T
        for name, rows in ((x.step, x.width), (cell.states[0], units))
    )
    bias = np.hstack([*(gate.bias for gate in cell.gates), np.zeros(units * len(cell.gates))])
    if cell.inner_bias is not None:
        bias[-units:] = cell.inner_bias
    weights = [build.constant(value[None].astype(np.float32), "weights") for value in (kernel, recurrent_kernel, bias)]
    states = [build.unsqueeze(_at_the_batch(loop.outer, build, item.first, x), [0]) for item in variables]
    outputs = [build.name("out") for _ in range(1 + len(variables))]
    node = helper.make_node(cell.op_type, [sequence, *weights, "", *states], outputs, loop.node.name, hidden_size=units)
    build.nodes.append(edited(node, linear_before_reset=1 if cell.op_type == "GRU" else None))
    results = [(item.stacked, outputs[0], 1) for item in loop.scan_outputs]
    results += [(item.last, output, 0) for item, output in zip(variables, outputs[1:], strict=True)]
    for name, output, axis in results:
        if name:
            build.squeeze(output, [axis])
            build.finish(name)
    return build.nodes


def _at_the_batch(scope: Scope, build: Builder, state: str, x: _Sequence) -> str:
    if scope.sizes.dimension(state, 0) == x.batch:
        return state
    rows = build.slice(build.op("Shape", x.whole), [1 - x.time_axis], [2 - x.time_axis], [0])
    return build.op("Expand", state, build.op("Concat", rows, build.integers([1]), axis=0))
