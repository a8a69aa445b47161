"""UpSampling, which Keras writes for each axis as Tile between two reshapes, or as Split and Concat."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from onnx import TensorProto

from tf2onnx_ctpad.symbolic.expressions import Linear, product_of, whole_factor
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import become, is_reshaping, producer
from tf2onnx_ctpad_handlers.matching.shape_rules import ONE
from tf2onnx_ctpad_handlers.matching.sizes import SymbolicSizes
from tf2onnx_ctpad_handlers.state import Conversion

REPEAT = "CtpadRepeat"
RESIZABLE = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT32)
_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class _Repeat:
    """Around a 1D convolution, TFLite may give just one side the extra axis 1. `factors` then counts it."""

    source: str
    factors: list[int]  # how often each element is repeated along each axis
    adds_axis: bool = False
    removes_axis: bool = False


def find_repeats(graph: Graph, conversion: Conversion) -> bool:
    sizes = SymbolicSizes(graph)
    barred = conversion.ops_of_the_user
    found: dict[str, _Repeat] = {}
    for node in graph.get_nodes():
        if (
            node.type in barred
            or node.need_skip()
            or not node.output
            or graph.get_dtype(node.output[0]) not in RESIZABLE
        ):
            continue
        find = _by_tiling if node.type in ("Reshape", "Squeeze") else _by_splitting
        if (repeat := find(graph, node, sizes, barred)) and _is_spatial(repeat.factors):
            found[node.output[0]] = _joined(found.get(repeat.source), repeat)
    for tensor, item in found.items():
        settings = {"factors": item.factors, "adds_axis": int(item.adds_axis), "removes_axis": int(item.removes_axis)}
        become(graph, graph.get_node_by_output(tensor), REPEAT, [item.source], **settings)
    return bool(found)


def _joined(first: _Repeat | None, second: _Repeat) -> _Repeat:
    if first is None or first.removes_axis or second.adds_axis:
        return second
    factors = [left * right for left, right in zip(first.factors, second.factors, strict=True)]
    return _Repeat(first.source, factors, first.adds_axis, second.removes_axis) if _is_spatial(factors) else second


def _is_spatial(factors: list[int]) -> bool:
    """With channels last or first."""
    return 3 <= len(factors) <= 5 and factors[0] == 1 and 1 in (factors[1], factors[-1])


def _by_tiling(graph: Graph, reshape: Node, sizes: SymbolicSizes, barred: Collection[str]) -> _Repeat | None:
    result = sizes.shape(reshape.output[0]) or []
    tilings: list[Node] = []
    found = None
    node = graph.get_node_by_output(reshape.input[0])
    for _ in range(_LONGEST_CHAIN):
        is_tiling = node is not None and node.type in ("Tile", "BroadcastTo") and not node.need_skip()
        if not (is_tiling or is_reshaping(node)) or node.type in barred:
            break
        tilings = [node, *tilings] if is_tiling else tilings
        shape = sizes.shape(node.input[0]) or []
        ranks = len(shape), len(result)
        before, after = (
            [item[0], ONE, *item[1:]] if sorted(ranks) == [len(item), 4] == [3, 4] else item for item in (shape, result)
        )
        if tilings and len(before) == len(after):
            factors = [whole_factor(size, multiple) or 0 for size, multiple in zip(before, after, strict=True)]
            is_unit_kept = ranks[0] == ranks[1] or factors[1] == 1
            if all(factors) and is_unit_kept and _is_spatial(factors) and _add_up(before, after, tilings, sizes):
                found = _Repeat(node.input[0], factors, ranks == (3, 4), ranks == (4, 3))
        node = graph.get_node_by_output(node.input[0])
    return found


def _add_up(shape: list[Linear], result: list[Linear], tilings: list[Node], sizes: SymbolicSizes) -> bool:
    """Tiling an axis of size 1 repeats each block behind it. That must be the block behind an axis of `shape`."""
    shape = list(shape)
    for node in tilings:
        before, after = sizes.shape(node.input[0]), sizes.shape(node.output[0])
        if before is None or after is None or len(before) != len(after):
            return False
        for position in reversed([index for index, size in enumerate(before) if size != after[index]]):
            block = product_of(after[position + 1 :])
            axes = [
                axis
                for axis, size in enumerate(shape)
                if size != result[axis] and product_of(shape[axis + 1 :]) == block
            ]
            if before[position] != ONE or not axes:
                return False
            shape[axes[-1]] *= after[position]
    return shape == result


def _by_splitting(graph: Graph, concat: Node, sizes: SymbolicSizes, barred: Collection[str]) -> _Repeat | None:
    if concat.type not in ("ConcatV2", "TFL_CONCATENATION"):
        return None
    parts = concat.input[:-1] if concat.type == "ConcatV2" else concat.input
    axis = sizes.integers(concat.input[-1]) if concat.type == "ConcatV2" else [concat.get_attr_value("axis", 0)]
    split = producer(graph, parts[0])
    if split is None or split.type != "Split" or split.need_skip() or "Split" in barred or not axis:
        return None
    shape = sizes.shape(split.input[1])
    split_axis = sizes.integers(split.input[0])
    if not shape or not split_axis or (axis[0] - split_axis[0]) % len(shape):
        return None
    count = len(parts) // len(split.output)
    if shape[axis[0]].value != len(split.output) or list(parts) != [
        name for name in split.output for _ in range(count)
    ]:
        return None
    return _Repeat(split.input[1], [count if index == axis[0] % len(shape) else 1 for index in range(len(shape))])
