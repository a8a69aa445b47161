"""Letting an LSTM, GRU or RNN node do by itself what the nodes around it spell out.

LSTM(x, ..., zeros)                    ->  LSTM(x, ...)
LSTM(x).Y[-1]                          ->  LSTM(x).Y_h
LSTM(flip(x))                          ->  flip(LSTM(x, direction="reverse"))
LSTM(x), LSTM(x, direction="reverse")  ->  LSTM(x, direction="bidirectional")
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from onnx import NodeProto

from tf2onnx_ctpad.ir.dependence import depends_on
from tf2onnx_ctpad.ir.nodes import attribute, edited, is_kind, is_op, label, optional_input, reads
from tf2onnx_ctpad.ir.operands import SliceBounds, filling, flipped_axes, integers, sliced_axes
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, apply_rules, require, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.traits import Kind

_LENGTHS, _STATES = 4, (5, 6)  # These are positions among the node's inputs.
_DIRECTIONS: list[object] = [{1: SliceBounds(0, 1)}, {1: SliceBounds(1, None)}]


def simplify_recurrent_layers(root: Scope, job: Job) -> None:
    apply_rules(root, [drop_zero_states, take_last_state, join_sequences])
    for scope in root.scopes():
        layers = [node for node in scope.nodes if is_kind(node, Kind.RECURRENT) and _is_plain(node)]
        for node in layers if layers and not scope.has_edits else ():
            _run_backwards(scope, node)
        if layers and not scope.has_edits:
            _merge_all_directions(scope, layers)


@rule(P[Kind.RECURRENT])
def drop_zero_states(op: Ops, node: Node) -> list[str] | None:
    inputs = ["" if at in _STATES and filling(node.scope, name) == 0 else name for at, name in enumerate(node.inputs)]
    return None if inputs == node.inputs else op.rewired(node, _trimmed(inputs))


@rule(P.Slice(P.Squeeze(P[Kind.RECURRENT].named("layer")).named("squeeze")), shared=True)
def take_last_state(node: Node, squeeze: Node, layer: Node) -> str | None:
    if node.sliced_axes() != {0: SliceBounds(-1, None)} or squeeze.integers("axes", 1) != [1]:
        return None
    require(_is_plain(layer.proto) and _direction(layer.proto) == "forward", "its last step may not be its last state")
    return require("".join(layer.outputs[1:2]), "the layer does not give its last state")


_FORWARD = P.Squeeze(P.Slice(P[Kind.RECURRENT].named("layer")).named("forward"))


@rule(P.Concat(_FORWARD, P.Squeeze(P.Slice.named("backward"))), shared=True)
def join_sequences(op: Ops, node: Node, forward: Node, backward: Node, layer: Node) -> str | None:
    """Replace the Concat of a bidirectional node's two sequences by one rearrangement of its output."""
    y, cuts = forward.input(0), (forward, backward)
    if y != backward.input(0) or _direction(layer.proto) != "bidirectional" or len(node.inputs) != 2:
        return None
    require([sliced_axes(node.scope, cut.proto, 4) for cut in cuts] == _DIRECTIONS, "it takes other parts")
    require(all(_squeeze_of(node.scope, cut.proto) for cut in cuts), "a direction has other readers")
    require(node.attribute("axis") in (2, -1) and not layer.attribute("layout"), "it joins another axis")
    return op.reshape(op.transpose(y, [0, 2, 1, 3]), [0, 0, 2 * layer.attribute("hidden_size")])


def _merge_all_directions(scope: Scope, layers: list[NodeProto]) -> None:
    """Layers behind equally many others cannot depend on each other, so all such pairs can merge in one sweep."""
    by_input = defaultdict(list)
    for node in layers:
        by_input[node.input[0]].append(node)
    pairs = [pair for group in by_input.values() for pair in itertools.permutations(group, 2)]
    pairs = [pair for pair in pairs if list(map(_direction, pair)) == ["forward", "reverse"]]
    depths = _recurrent_depths(scope) if pairs else {}
    for forward, backward in pairs:
        if depths[id(forward)] == depths[id(backward)] and not any(map(scope.is_replaced, (forward, backward))):
            _merge_directions(scope, forward, backward)
    for forward, backward in pairs:  # Merging any other pair changes which layers depend on which.
        is_open = depths[id(forward)] != depths[id(backward)] and not scope.has_edits
        if (
            is_open
            and not depends_on(scope, backward.input, forward)
            and not depends_on(scope, forward.input, backward)
        ):
            _merge_directions(scope, forward, backward)


def _recurrent_depths(scope: Scope) -> dict[int, int]:
    """Return, by each node's id, the most recurrent layers on any path to its results."""
    by_value: dict[str, int] = {}
    depths = {}
    for node in scope.nodes:
        depths[id(node)] = max((by_value.get(name, 0) for name in reads(node)), default=0) + is_kind(
            node, Kind.RECURRENT
        )
        by_value |= dict.fromkeys(node.output, depths[id(node)])
    return depths


def _is_plain(node: NodeProto) -> bool:
    """Return whether time comes first, all its sequences have the whole length, and it has no peepholes."""
    return not attribute(node, "layout", 0) and not optional_input(node, _LENGTHS) and len(node.input) <= 7


def _direction(node: NodeProto) -> str:
    return str(attribute(node, "direction", b"forward").decode())


def _trimmed(names: list[str]) -> list[str]:
    return names[: max(index for index, name in enumerate(names) if name) + 1]


def _squeeze_of(scope: Scope, node: NodeProto) -> NodeProto | None:
    """Return the Squeeze that takes the axis of directions off the node's first output, if nothing else reads that."""
    reader = scope.sole_consumer(node.output[0])
    return (
        reader
        if reader is not None and is_op(reader, "Squeeze") and integers(scope, reader, "axes", 1) == [1]
        else None
    )


def _run_backwards(scope: Scope, node: NodeProto) -> None:
    """The new flip cancels against the one with which a bidirectional layer puts this sequence back in order."""
    perm, source = [0, 1, 2], scope.producer(node.input[0])
    while source is not None and is_op(source, "Transpose") and len(step := attribute(source, "perm", ())) == 3:
        perm, source = [step[axis] for axis in perm], scope.producer(source.input[0])
    squeeze = _squeeze_of(scope, node)
    if source is None or flipped_axes(scope, source, 3) != {perm[0]} or _direction(node) != "forward":
        return
    if squeeze is None and scope.is_read(node.output[0]):
        return
    build = scope.builder(label(node))
    inputs = [build.transpose(source.input[0], perm), *node.input[1:]]
    scope.replace(node, [*build.nodes, edited(node, inputs, direction="reverse")])
    if squeeze is not None:
        build = scope.builder(label(squeeze))
        build.flip(build.like(squeeze, squeeze.input), [0])
        scope.replace(squeeze, build.finish(squeeze.output[0]))


def _merge_directions(scope: Scope, forward: NodeProto, backward: NodeProto) -> None:
    pair = forward, backward
    settings = [edited(node, node.input[:1], [], direction=None) for node in pair]
    if forward.op_type != backward.op_type:
        return
    if settings[0].input != settings[1].input or settings[0].attribute != settings[1].attribute:
        return
    operands = [[optional_input(node, index) for node in pair] for index in range(1, 7)]
    weights = [[scope.constant(name) for name in names] for names in operands[:3] if any(names)]
    is_plain = all(item.name in ("hidden_size", "linear_before_reset") for item in settings[0].attribute)
    if (
        not is_plain
        or any(all(names) != any(names) for names in operands)
        or len(forward.output) != len(backward.output)
    ):
        return
    if any(value is None for values in weights for value in values):
        return
    build = scope.builder(label(forward))
    joined = [build.op("Concat", *names, axis=0) if any(names) else "" for names in operands]
    outputs = [build.name("out") for _ in forward.output]
    build.nodes.append(edited(forward, _trimmed([forward.input[0], *joined]), outputs, direction="bidirectional"))
    for index, output in enumerate(outputs):
        for position, node in enumerate(pair):
            if scope.is_read(node.output[index]):
                build.slice(output, [position], [position + 1], [0 if index else 1])
                build.finish(node.output[index])
    scope.replace(forward, build.nodes)
    scope.replace(backward, [])
