"""InstanceNormalization of a single pixel, as at the bottleneck of a pix2pix U-Net.

At a batch above 1 the CUDA provider takes cuDNN's unbiased variance, which is then 0 / 0. Its path for a batch of 1
does not, so the batch becomes further channels. The Reshapes only rename memory, and all layers share two launches.

    InstanceNormalization(x, s, b)  ->  InstanceNormalization(x as [1, N * C, ...], s N times, b N times) as [N, C, ...]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import is_op
from tf2onnx_ctpad.ir.patterns import P, match
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.values import Node, Value
from tf2onnx_ctpad.passes.lower.device_placement import SMALL
from tf2onnx_ctpad.shapes.bounds import least_value
from tf2onnx_ctpad.shapes.expressions import ONE, Size, product_of


def _pixels(scope: Scope, node: NodeProto) -> Size | None:
    """Return the number of positions that a layer normalises over, if its batch can be above 1."""
    shape = scope.sizes.shape(node.input[0]) if is_op(node, "InstanceNormalization") else None
    if not shape or shape[0] == ONE or not all(scope.shape(node.input[1]) or [None]):
        return None
    return product_of(shape[2:])


def has_one_pixel(scope: Scope, node: NodeProto) -> bool:
    return _pixels(scope, node) == ONE


def may_have_one_pixel(scope: Scope, node: NodeProto) -> bool:
    pixels = _pixels(scope, node)
    return pixels is not None and least_value(pixels, scope.sizes.least_symbols) < 2


def fold_batch_into_channels(scope: Scope, nodes: Sequence[NodeProto]) -> None:
    groups = defaultdict(list)
    for node in nodes:
        x, scale, shift = node.input
        are_stored = scope.is_stored(scale) and scope.is_stored(shift)  # Others may follow from an earlier layer.
        groups[scope.sizes.dimension(x, 0), scope.dtype(scale), None if are_stored else id(node)].append(node)
    for group in groups.values():
        build = scope.builder(f"{scope.name_of(group[0])}/lowered")
        repeated = iter(_repeated_parameters(scope, group, build))
        for node in group:
            kept = [0] * (len(scope.sizes.shape(node.input[0]) or ()) - 2)
            parameters = [build.reshape(next(repeated), [-1]) for _ in range(2)]
            result = build.like(
                node, [build.reshape(node.input[0], [1, -1, *kept]), *parameters], name=scope.name_of(node)
            )
            build.reshape(result, [-1, _channels(scope, node), *kept])
            scope.replace(node, build.finish(node.output[0]))
            build = scope.builder(f"{scope.name_of(group[0])}/lowered")


def _channels(scope: Scope, node: NodeProto) -> int:
    return (scope.shape(node.input[1]) or [0])[0] or 0


def _repeated_parameters(scope: Scope, nodes: list[NodeProto], build: Builder) -> list[str]:
    """Return each scale and shift with a row for each image of the batch."""
    names = [name for node in nodes for name in node.input[1:]]
    sizes = [_channels(scope, node) for node in nodes for _ in range(2)]
    if sum(sizes) <= SMALL:  # The provider would repeat so few on the CPU, and then copy them.
        names.append(build.constant(np.zeros(SMALL, helper.tensor_dtype_to_np_dtype(scope.dtype(names[0])))))
        sizes.append(SMALL)
    batch = scope.sizes.dimension(nodes[0].input[0], 0)
    if batch.value is None:
        fed = (name for name in sorted(scope.inputs) if scope.sizes.dimension(name, 0) == batch)
        rows = build.slice(build.op("Shape", next(fed, nodes[0].input[0])), [0], [1], [0])
        shape = build.op("Concat", rows, build.integers([1]), axis=0)
    else:
        shape = build.integers([batch.value, 1])
    return build.split(build.op("Tile", build.unsqueeze(build.op("Concat", *names, axis=0), [0]), shape), sizes, 1)


_REPEATED = P.Reshape(P.Split(P.Tile(P.Unsqueeze(P.Concat.named("joined")))).named("split")).named("flat")


@rule(P.Reshape(P.InstanceNormalization(P.Reshape("x").named("view"), "scale", "shift").named("layer")), shared=True)
def unfold_batch(op: Ops, node: Node, layer: Node, view: Node, x: Value, scale: Value, shift: Value) -> str | None:
    first, second = _parameter(scale), _parameter(shift)
    if not first or not second or not layer.output.sole_user:
        return None
    channels, kept = first.size(0), [0] * (x.rank - 2)
    targets = [item.integers("shape", 1) for item in (view, node)]
    is_ours = targets == [[1, -1, *kept], [-1, channels, *kept]] and x.size(1) in (channels, None)
    return op.like(layer.proto, [x, first, second]) if is_ours else None


def _parameter(value: Value) -> Value | None:
    """Return the vector that `value` repeats."""
    if not (found := match(_REPEATED, value)):
        return None
    split, parts = found["split"], found["joined"].inputs
    is_ours = split.attribute("axis") == 1 and split.integers("split", 1) == [part.size(0) for part in parts]
    return parts[split.outputs.index(found["flat"].input(0))] if is_ours and parts[0].rank == 1 else None
