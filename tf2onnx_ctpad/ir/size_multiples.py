"""The multiple that a model needs its input's sizes to be, so that its skip connections meet."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.ir.axes import SPATIAL, concatenated_sizes, input_roles, sizes_with
from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_op
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.sizes import ScopeSizes
from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, axis_size, product_of
from tf2onnx_ctpad.shapes.traits import Kind

_LARGEST = 1 << 16


@dataclass(frozen=True)
class SizeMultiples:
    """Each dictionary is keyed by the role of an axis, such as "height"."""

    to_run: dict[str, int]
    to_keep_the_size: dict[str, int]  # At these, an output that can have the input's size has it.
    unproved_node: str | None  # The first node whose sizes are not proved to agree at any multiple.


def size_multiples(root: Scope) -> SizeMultiples | None:
    """Follow the sizes as multiples of a symbol. Return None if no spatial axis is dynamic."""
    roles = input_roles(root)
    spatial = [role for role in dict.fromkeys(roles.values()) if role in SPATIAL]
    if not spatial:
        return None

    @functools.cache
    def findings(multiples: tuple[int, ...]) -> tuple[list[str], int]:
        """Return the nodes whose sizes may not agree, and how many of the outputs' sizes are an input's."""
        factors = dict(zip(spatial, multiples, strict=True))
        assumed = {size: axis_size(role, 0) * factors.get(role, 1) for size, role in roles.items()}
        sizes = sizes_with(root, assumed)
        unproved = [
            root.name_of(node) for node in root.nodes if any(len(own) > 1 for own in sizes_to_agree(sizes, node))
        ]
        return unproved, sum(size in assumed.values() for name in root.outputs for size in sizes.shape(name) or ())

    largest = (total_stride(root),) * len(spatial)
    unproved, kept = findings(largest)
    keeping = _least(largest, lambda multiples: findings(multiples) == (unproved, kept))
    running = _least(keeping, lambda multiples: findings(multiples)[0] == unproved)
    to_run, to_keep = (dict(zip(spatial, multiples, strict=True)) for multiples in (running, keeping))
    return SizeMultiples(to_run, to_keep, next(iter(unproved), None))


def sizes_to_agree(sizes: ScopeSizes, node: NodeProto) -> Iterator[set[Size]]:
    """Yield each set of sizes that must be equal for `node` to run."""
    yield from concatenated_sizes(sizes, node)
    if is_kind(node, Kind.ELEMENTWISE) and len(node.input) > 1:
        shapes = [sizes.shape(name) or [] for name in node.input if name]
        for axis in range(1, max(map(len, shapes)) + 1):
            yield {shape[-axis] for shape in shapes if len(shape) >= axis} - {ONE}
    elif is_kind(node, Kind.RESHAPE):
        yield {product_of(sizes.shape(name) or ()) for name in (node.input[0], node.output[0])}
    elif is_op(node, "MatMul") and (left := sizes.shape(node.input[0])) and (right := sizes.shape(node.input[1])):
        yield {left[-1], right[-2:][0]}
        for pair in zip(left[-3::-1], right[-3::-1], strict=False):
            yield set(pair) - {ONE}
    elif is_kind(node, Kind.SPLIT) and (whole := sizes.shape(node.input[0])):
        axis = attribute(node, "axis", 0)
        yield {whole[axis], sum(((sizes.shape(name) or whole)[axis] for name in node.output), ZERO)}
    elif is_kind(node, Kind.SPACE_TO_DEPTH):
        yield {ZERO, *(size % attribute(node, "blocksize") for size in (sizes.shape(node.input[0]) or ())[2:])}


def total_stride(root: Scope) -> int:
    """Return a multiple that every stride divides, along each path through the model."""
    totals: dict[str, int] = {}
    for node in root.nodes:
        before = math.lcm(*(totals.get(name, 1) for name in node.input))
        own = attribute(node, "blocksize") if is_kind(node, Kind.SPACE_TO_DEPTH) else 1
        if is_kind(node, Kind.CONVOLUTION, Kind.POOLING):
            own = math.lcm(*attribute(node, "strides", ()))
        elif is_kind(node, Kind.SPLIT):
            own = len(node.output)
        totals |= dict.fromkeys(node.output, before * own if before * own <= _LARGEST else before)
    return math.lcm(*totals.values())


def _least(multiples: tuple[int, ...], suffices: Callable[[tuple[int, ...]], bool]) -> tuple[int, ...]:
    """Lower each multiple to the least of its divisors that suffices."""
    for index, multiple in enumerate(multiples):
        divisors = [number for number in range(1, min(multiple, _LARGEST) + 1) if multiple % number == 0]
        for divisor in reversed(divisors):
            lower = (*multiples[:index], divisor, *multiples[index + 1 :])
            # Nothing below a multiple that fails can suffice, so only a prime step down is worth a try.
            step, rest = divmod(multiples[index], divisor)
            if not rest and step > 1 and all(step % n for n in range(2, step)) and suffices(lower):
                multiples = lower
    return multiples
