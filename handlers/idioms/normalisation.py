"""Instance, group and layer normalisation, however they are written out."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto
from tf2onnx import utils

from tf2onnx_ctpad.graph.nodes import Array
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import become, before_reshaping, float_constant, is_reshaping, only_reader, producer
from tf2onnx_ctpad_handlers.matching.groupings import Grouping, groupings
from tf2onnx_ctpad_handlers.matching.moments import FOLLOWED, ROOTS, Moments, reduced_axes
from tf2onnx_ctpad_handlers.matching.shape_rules import ONE
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

NORMALISE = "CtpadNormalisation"
_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_REACH = 8  # nodes, from the root of the variance to a mean before it or to the result behind it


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


def find_normalisations(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    barred = conversion.ops_of_the_user
    found: list[_Found] = []
    for node in graph.get_nodes():
        if node.type in (*ROOTS, "Pow", *_BATCH_NORMS) and node.type not in barred and not node.need_skip():
            cores = (
                _of_batch_norm(graph, node, sizes) if node.type in _BATCH_NORMS else _around(graph, node, sizes, barred)
            )
            found += filter(None, (_widest(graph, core, sizes, barred) for core in cores))
    for item in found:  # only now, since proving one may lead through another
        _replace(graph, item)
    return bool(found)


def _around(graph: Graph, root: Node, sizes: SymbolicSizes, barred: Collection[str]) -> list[_Core]:
    """The normalised values that use `root`, if that is the root of a variance."""
    for reduction in _upstream(graph, root, _REACH):
        axes = reduced_axes(reduction, sizes) if reduction.type in ("Mean", "Sum") else None
        candidates = [reduction.input[0], *(name for node in _upstream(graph, reduction, 2) for name in node.input)]
        for x in dict.fromkeys(candidates) if axes else ():
            if axes and sizes.shape(x) == sizes.shape(reduction.input[0]):
                moments = Moments(graph, sizes, x, axes, barred)
                cores = list(_results(graph, root.output[0], moments, x, axes)) if moments.value(root.output[0]) else []
                if cores and moments.epsilon:
                    return cores
    return []


def _upstream(graph: Graph, node: Node, steps: int) -> Iterator[Node]:
    """The arithmetic before `node`, nearest first."""
    level = [node]
    seen = set()
    for _ in range(steps):
        sources = (producer(graph, name) for item in level for name in item.input)
        level = [item for item in sources if item is not None and (item.type in FOLLOWED or is_reshaping(item))]
        level = [item for item in dict.fromkeys(level) if item not in seen]
        seen.update(level)
        yield from level


def _results(graph: Graph, root: str, moments: Moments, x: str, axes: set[int]) -> Iterator[_Core]:
    level = [root]
    seen = set()
    for _ in range(_REACH):
        readers = (reader.output[0] for name in level for reader in graph.find_output_consumers(name) if reader.output)
        fresh = [name for name in dict.fromkeys(readers) if name not in seen and moments.value(name)]
        seen.update(fresh)
        level = []
        for name in fresh:
            if (affine := moments.as_normalised(name)) and moments.epsilon:
                yield _Core(x, axes, moments.epsilon, name, *affine)
            else:
                level.append(name)


def _of_batch_norm(graph: Graph, node: Node, sizes: SymbolicSizes) -> list[_Core]:
    """Keras 2 normalises a layer with the statistics of a reshaped batch."""
    shape = sizes.shape(node.input[0])
    scale, shift = (_filled(graph, name) for name in node.input[1:3])
    is_read = any(name in graph.outputs or graph.find_output_consumers(name) for name in node.output[1:])
    if not node.get_attr_value("is_training", 1) or is_read or not shape or scale is None or shift is None:
        return []
    channels = 1 if node.data_format.startswith("NC") else len(shape) - 1
    placed = [-1, *[1] * (len(shape) - 1 - channels)]
    axes = set(range(len(shape))) - {channels}
    epsilon = node.get_attr_value("epsilon", 1e-4)
    return [_Core(node.input[0], axes, epsilon, node.output[0], scale.reshape(placed), shift.reshape(placed))]


def _filled(graph: Graph, tensor: str) -> Array | None:
    node = producer(graph, tensor)
    value = float_constant(graph, node.input[1] if node is not None and node.type == "Fill" else tensor)
    return value.ravel()[:1] if value is not None and value.size and (value == value.flat[0]).all() else value


def _widest(graph: Graph, core: _Core, sizes: SymbolicSizes, barred: Collection[str]) -> _Found | None:
    """With as much as possible of the reshaping around `core`, and of the scaling and shifting behind it."""
    shape = sizes.shape(core.x) or []
    if graph.get_dtype(core.x) != TensorProto.FLOAT or "Reshape" in barred:
        return None
    # The earliest, but not one with the extra axis that a 1D convolution has.
    sources = before_reshaping(graph, core.x)[::-1]
    sources.sort(key=lambda name: (sizes.shape(name) or [])[1:].count(ONE))
    for source in sources:
        for grouping in groupings(sizes.shape(source) or [], shape, core.axes) if sizes.shape(source) else ():
            scale, shift = (grouping.as_parameter(value, shape) for value in (core.scale, core.shift))
            if scale is not None and shift is not None:
                steps = _extensions(
                    graph, _Found(source, grouping, core.epsilon, core.result, scale, shift), sizes, barred
                )
                if whole := [step for step in steps if sizes.shape(step.result) == grouping.shape]:
                    return whole[-1]
    return None


def _extensions(graph: Graph, found: _Found, sizes: SymbolicSizes, barred: Collection[str]) -> Iterator[_Found]:
    yield found
    while (reader := only_reader(graph, found.result)) is not None and reader.type not in barred:
        if reader.type in ("Mul", "Add", "AddV2"):
            constant = float_constant(graph, reader.input[reader.input[0] == found.result])
            shape = sizes.shape(found.result)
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
        if reader.type != "Identity":  # so that the new node keeps the layer's name
            yield found


def _replace(graph: Graph, found: _Found) -> None:
    node = graph.get_node_by_output(found.result)
    parameters = [
        graph.make_const(utils.make_name(node.name), value.astype(np.float32)).output[0]
        for value in (found.scale, found.shift)
    ]
    grouping = found.grouping
    settings = {
        "axis": grouping.first,
        "last_axis": grouping.last,
        "rank": len(grouping.shape),
        "groups": grouping.groups,
    }
    become(graph, node, NORMALISE, [found.source, *parameters], epsilon=found.epsilon, **settings)
