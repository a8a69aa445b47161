"""Moving Transposes out of a Loop, so that they run once and not in every iteration.

Loop { Transpose(Gather(x, i)) }     ->  Loop { Gather(transposed x, i) }
Loop { scan output Transpose(y) }    ->  Transpose(Loop { scan output y })
Loop(h) { Conv(Transpose(h)), ... }  ->  Loop(Transpose(h)) { Conv(h), ... }, once the layout pass has run
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import NodeProto, ValueInfoProto

from tf2onnx_ctpad.ir.loops import Loop, ScanOutput, Variable, loops_in
from tf2onnx_ctpad.ir.nodes import attribute, channels_first, channels_last, edited, is_kind, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import Kind

_CONVOLUTIONS = (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION)


def put_channels_first_in_variables(root: Scope, job: Job) -> None:
    for loop in loops_in(root):
        before, after = loop.outer.builder(label(loop.node)), loop.outer.builder(label(loop.node))
        entering, leaving = loop.body.builder(label(loop.node)), loop.body.builder(label(loop.node))
        variables = list(loop.variables)
        for index, item in enumerate(loop.variables):
            rank = len(loop.body.shape(item.current.name) or ())
            if rank > 2 and _is_transposed_there_and_back(loop.body, item, rank):
                inward, outward = channels_first(rank), channels_last(rank)
                current = _transposed(item.current, entering.name("variable"), inward)
                following = _transposed(item.following, leaving.transpose(item.following.name, inward), inward)
                variables[index] = Variable(
                    before.transpose(item.first, inward), current, following, after.name("last")
                )
                entering.transpose(current.name, outward)
                entering.finish(item.current.name)
                if loop.outer.is_read(item.last):
                    after.transpose(variables[index].last, outward)
                    after.finish(item.last)
        if before.nodes:
            changed = replace(loop, variables=variables, nodes=[*entering.nodes, *loop.nodes, *leaving.nodes])
            loop.outer.replace(loop.node, [*before.nodes, changed.as_node(), *after.nodes])


def _is_transposed_there_and_back(body: Scope, variable: Variable, rank: int) -> bool:
    readers, last = body.consumers(variable.current.name), body.producer(variable.following.name)
    is_only_transposed = readers and all(_perm(node) == channels_first(rank) for node in readers)
    if is_only_transposed and last is not None and _perm(last) == channels_last(rank):
        # With three axes the two Transposes are the same, so those that we have just added would match again.
        return not is_op(body.producer(last.input[0]), "Transpose")
    return _is_transposed_for_convolutions(body, variable.current.name, rank)


def _is_transposed_for_convolutions(body: Scope, name: str, rank: int) -> bool:
    """Return whether `name` and its elementwise neighbours meet convolutions, but only behind Transposes."""
    joined, pending, is_found = set(), [name], False
    while pending:
        if (name := pending.pop()) in joined or not body.defines(name) or body.is_stored(name):
            continue
        joined.add(name)
        for node in filter(None, (body.producer(name), *body.consumers(name))):
            if is_kind(node, *_CONVOLUTIONS):
                return False
            if is_kind(node, Kind.ELEMENTWISE, Kind.CONCAT, Kind.SPLIT):
                pending += [*node.input, *node.output]
            elif is_op(node, "Transpose") and node.input[0] == name and attribute(node, "perm") == channels_first(rank):
                is_found |= any(is_kind(reader, *_CONVOLUTIONS) for reader in body.consumers(node.output[0]))
            elif is_op(node, "Transpose") and node.input[0] != name and attribute(node, "perm") == channels_last(rank):
                is_found |= is_kind(body.producer(node.input[0]), *_CONVOLUTIONS)
    return is_found


def _transposed(value: ValueInfoProto, name: str, perm: Sequence[int]) -> ValueInfoProto:
    result = ValueInfoProto(name=name, type=value.type)
    dims = value.type.tensor_type.shape.dim
    if len(dims) == len(perm):
        for target, axis in zip(result.type.tensor_type.shape.dim, perm, strict=True):
            target.CopyFrom(dims[axis])
    return result


def move_transposes_out(root: Scope, job: Job) -> None:
    for loop in loops_in(root):
        before, after = loop.outer.builder(label(loop.node)), loop.outer.builder(label(loop.node))
        nodes = list(loop.nodes)
        for index, node in enumerate(loop.nodes):
            if (perm := _perm(node)) and (gather := _step_of_a_sequence(loop, node.input[0], len(perm))):
                axis = attribute(gather, "axis", 0) % (len(perm) + 1)
                whole = before.transpose(gather.input[0], [axis, *(item + (item >= axis) for item in perm)])
                nodes[index] = edited(gather, [whole, gather.input[1]], node.output, axis=0)
        scans = list(loop.scan_outputs)
        inner = loop.body.builder(label(loop.node))
        for index, item in enumerate(loop.scan_outputs):
            last = loop.body.producer(item.step.name)
            if last is not None and (perm := _perm(last)) and not loop.body.consumers(item.step.name):
                step = _transposed(
                    item.step, inner.op("Identity", last.input[0]), sorted(range(len(perm)), key=perm.__getitem__)
                )
                scans[index] = ScanOutput(step, after.name("stacked"))
                after.op("Transpose", scans[index].stacked, perm=[0, *(axis + 1 for axis in perm)])
                after.finish(item.stacked)
        if after.nodes or any(new is not old for new, old in zip(nodes, loop.nodes, strict=True)):
            changed = replace(loop, scan_outputs=scans, nodes=[*nodes, *inner.nodes])
            loop.outer.replace(loop.node, [*before.nodes, changed.as_node(), *after.nodes])


def _perm(node: NodeProto) -> list[int]:
    return list(attribute(node, "perm", ())) if is_op(node, "Transpose") else []


def _step_of_a_sequence(loop: Loop, name: str, rank: int) -> NodeProto | None:
    """Return the Gather that takes `name` from a tensor outside, if each iteration takes another part."""
    gather = loop.body.producer(name) if loop.body.sole_consumer(name) else None
    if gather is None or not is_op(gather, "Gather") or loop.body.defines(gather.input[0]):
        return None
    return gather if loop.body.shape(gather.input[1]) == () and not loop.is_invariant(gather.input[1]) else None
