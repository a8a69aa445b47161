"""Instance, group and layer normalisation, however they are written out.

(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + shift  ->  InstanceNormalization or LayerNormalization
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.nodes import Array, channels_first, channels_last
from tf2onnx_ctpad.shapes.expressions import ONE
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss, is_reshaping, log_near_miss
from tf2onnx_ctpad_handlers.matching.groupings import Grouping, groupings
from tf2onnx_ctpad_handlers.matching.moments import FOLLOWED, ROOTS, Moments, reduced_axes
from tf2onnx_ctpad_handlers.ops.op import Op

_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_REACH = 8  # We search this many nodes from the square root, back to a mean and on to the result.


@dataclass(frozen=True)
class _Core:
    """`result` is `x`, normalised over `axes`, times `scale` plus `shift`."""

    x: str
    axes: set[int]
    epsilon: float
    result: str
    scale: Array
    shift: Array


@dataclass(frozen=True)
class _Found:
    source: str
    grouping: Grouping
    epsilon: float
    result: str
    scale: Array
    shift: Array


def _pattern(context: Context, node: Node) -> None:
    for core in _of_batch_norm(context, node) if node.type in _BATCH_NORMS else _around(context, node):
        try:
            found = _widest(context, core)
        except NearMiss as miss:  # Another result of the same statistics may still match.
            log_near_miss(IDIOM.name, node.name, miss)
            continue
        result = context.node(found.result)
        parameters = [graphs.add_constant(result, value.astype(np.float32)) for value in (found.scale, found.shift)]
        context.replace(result, [found.source, *parameters], found)


def _around(context: Context, root: Node) -> list[_Core]:
    """Return the normalised values that use `root`, if that is the square root of a variance."""
    reductions = [node for node in _upstream(context, root, _REACH) if node.type in ("Mean", "Sum")]
    for reduction in reductions:
        axes = reduced_axes(context, reduction)
        candidates = [reduction.input[0], *(name for node in _upstream(context, reduction, 2) for name in node.input)]
        for x in dict.fromkeys(candidates):
            if axes and context.sizes.shape(x) == context.sizes.shape(reduction.input[0]):
                moments = Moments(context, x, axes)
                cores = list(_results(context, root.output[0], moments, x, axes))
                if cores:
                    return cores
    if reductions and root.type in ROOTS:
        raise NearMiss("it is not proved to be part of (x - mean) / sqrt(variance + epsilon)")
    return []


def _upstream(context: Context, node: Node, steps: int) -> Iterator[Node]:
    """Yield the arithmetic before `node`, nearest first."""
    level = [node]
    seen = set()
    for _ in range(steps):
        sources = (context.producer(name) for item in level for name in item.input)
        level = [item for item in sources if item is not None and (item.type in FOLLOWED or is_reshaping(item))]
        level = [item for item in dict.fromkeys(level) if item not in seen]
        seen.update(level)
        yield from level


def _results(context: Context, root: str, moments: Moments, x: str, axes: set[int]) -> Iterator[_Core]:
    level = [root] if moments.value(root) else []
    seen = set()
    for _ in range(_REACH):
        readers = (reader.output[0] for name in level for reader in context.readers(name) if reader.output)
        fresh = [name for name in dict.fromkeys(readers) if name not in seen and moments.value(name)]
        seen.update(fresh)
        level = []
        for name in fresh:
            if (affine := moments.as_normalised(name)) and moments.epsilon:
                yield _Core(x, axes, moments.epsilon, name, *affine)
            else:
                level.append(name)


def _of_batch_norm(context: Context, node: Node) -> list[_Core]:
    """Read a batch normalisation in training mode, which is how Keras 2 writes a layer normalisation."""
    shape = context.sizes.shape(node.input[0])
    scale, shift = (_filled(context, name) for name in node.input[1:3])
    is_read = any(
        name in context.graph.outputs or context.graph.find_output_consumers(name) for name in node.output[1:]
    )
    if not node.get_attr_value("is_training", 1) or is_read or not shape or scale is None or shift is None:
        return []
    channels = 1 if node.data_format.startswith("NC") else len(shape) - 1
    placed = [-1, *[1] * (len(shape) - 1 - channels)]
    axes = set(range(len(shape))) - {channels}
    epsilon = node.get_attr_value("epsilon", 1e-4)
    return [_Core(node.input[0], axes, epsilon, node.output[0], scale.reshape(placed), shift.reshape(placed))]


def _filled(context: Context, tensor: str) -> Array | None:
    node = context.producer(tensor)
    value = context.float_constant(node.input[1] if node is not None and node.type == "Fill" else tensor)
    return value.ravel()[:1] if value is not None and value.size and (value == value.flat[0]).all() else value


def _widest(context: Context, core: _Core) -> _Found:
    """Return `core` with as much as possible of the reshaping around it, and of the scaling and shifting behind it."""
    shape = context.shape(core.x)
    if context.graph.get_dtype(core.x) != TensorProto.FLOAT:
        raise NearMiss("it does not compute in float32")
    # Prefer the earliest source, but not one with the extra axis that a 1D convolution has.
    shapes = {name: context.sizes.shape(name) or [] for name in reversed(context.before_reshaping(core.x))}
    for source in sorted(filter(shapes.get, shapes), key=lambda name: shapes[name][1:].count(ONE)):
        for grouping in groupings(shapes[source], shape, core.axes):
            scale, shift = (grouping.as_parameter(value, shape) for value in (core.scale, core.shift))
            if scale is not None and shift is not None:
                steps = _extensions(context, _Found(source, grouping, core.epsilon, core.result, scale, shift))
                if whole := [step for step in steps if context.sizes.shape(step.result) == grouping.shape]:
                    return whole[-1]
    raise NearMiss(f"no instance, group or layer normalisation takes its statistics over the axes {sorted(core.axes)}")


def _extensions(context: Context, found: _Found) -> Iterator[_Found]:
    yield found
    while (reader := context.only_reader(found.result)) is not None:
        if reader.type in ("Mul", "Add", "AddV2"):
            constant = context.float_constant(reader.input[reader.input[0] == found.result])
            shape = context.sizes.shape(found.result)
            operand = None if constant is None or not shape else found.grouping.as_parameter(constant, shape)
            if operand is None:
                return
            if reader.type == "Mul":
                found = replace(found, scale=found.scale * operand, shift=found.shift * operand)
            else:
                found = replace(found, shift=found.shift + operand)
        elif not is_reshaping(reader):
            return
        found = replace(found, result=reader.output[0])
        if reader.type != "Identity":  # The new node then keeps the layer's name.
            yield found


def _emit(op: Op, found: _Found) -> None:
    op.finish(_by_groups(op, found) if found.grouping.groups else _by_layer(op, found))


def _by_layer(op: Op, found: _Found) -> str:
    """Emit a layer normalisation. An inner axis, such as channels that come first, is moved to the end for it."""
    first, last, rank = found.grouping.first, found.grouping.last, len(found.grouping.shape)
    perm = [*range(first), *range(last + 1, rank), *range(first, last + 1)]
    value = _over_last_axes(op, found.epsilon, op.build.transpose(op.inputs[0], perm), list(range(first - last - 1, 0)))
    return op.build.transpose(value, np.argsort(perm).tolist())


def _over_last_axes(op: Op, epsilon: float, x: str, axes: list[int]) -> str:
    build = op.build
    _, scale, shift = op.inputs
    if build.opset >= 17:
        return op.main("LayerNormalization", x, scale, shift, axis=axes[0], epsilon=epsilon)
    # These are exactly the nodes that onnxruntime fuses.
    deviations = build.op("Sub", x, build.reduce("ReduceMean", x, axes))
    variance = build.reduce("ReduceMean", build.op("Pow", deviations, build.number(2)), axes)
    value = build.op("Div", deviations, build.op("Sqrt", build.op("Add", variance, build.number(epsilon))))
    return op.main("Add", build.op("Mul", value, scale), shift)


def _by_groups(op: Op, found: _Found) -> str:
    build = op.build
    rank, groups, epsilon = len(found.grouping.shape), found.grouping.groups, found.epsilon
    is_last = found.grouping.first == rank - 1
    value = build.transpose(op.inputs[0], channels_first(rank)) if is_last else op.inputs[0]
    scale, shift = (np.asarray(op.constant(index)) for index in (1, 2))
    if groups == len(scale):
        value = op.main("InstanceNormalization", value, *op.inputs[1:], epsilon=epsilon)
    else:  # ONNX's GroupNormalization needs opset 21, and has no CUDA kernel.
        plain = [build.constant(np.full(groups, number, np.float32)) for number in (1, 0)]
        length = math.prod(size or 0 for size in (op.shape() or (None, None))[1:]) // groups or -1
        grouped = op.main("InstanceNormalization", build.reshape(value, [0, groups, length]), *plain, epsilon=epsilon)
        value = build.op("Reshape", grouped, build.op("Shape", value))
        if (scale != 1).any() or shift.any():
            value = build.scale_and_shift(value, scale, shift)
    return build.transpose(value, channels_last(rank)) if is_last else value


IDIOM = Idiom("normalisation", (*ROOTS, "Pow", *_BATCH_NORMS), _pattern, _emit)
