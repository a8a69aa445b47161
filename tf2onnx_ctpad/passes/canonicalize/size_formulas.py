"""Finding a short sequence of ONNX nodes that computes a list of symbolic sizes from the shapes of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.shapes.expressions import ONE, ZERO, Size, polynomial, symbol, whole_factor


@dataclass(frozen=True)
class Formula:
    """An int64 vector or scalar: a constant, the Shape of a tensor, or an op on other formulas."""

    op_type: str
    operands: tuple[Formula, ...] = ()
    tensor: str = ""
    constant: tuple[int, ...] | int = ()

    def nodes(self) -> set[Formula]:
        """Return the parts that each take a node."""
        return set() if self.op_type == "Constant" else {self}.union(*(item.nodes() for item in self.operands))

    def emit(self, build: Builder, made: dict[Formula, str]) -> str:
        """Add the nodes that are not yet in `made`, and return the name of the result."""
        if self.op_type == "Constant":
            return build.constant(np.array(self.constant, np.int64))
        if self not in made:
            inputs = [item.emit(build, made) for item in self.operands] or [self.tensor]
            made[self] = build.op(self.op_type, *inputs, axis=0 if self.op_type == "Concat" else None)
        return made[self]


@dataclass(frozen=True)
class FormulaFinder:
    shapes: dict[tuple[Size, ...], str]  # These are the tensors whose Shape may be taken.
    free: Set[Formula]  # These are computed anyway.
    opset: int
    is_scalar: bool

    def find(self, sizes: Sequence[Size]) -> Formula | None:
        """Return the formula that takes the fewest new nodes, or None if the sizes cannot be computed here."""
        if not any(size.terms for size in sizes):
            return self._constant([size.constant for size in sizes])
        formulas = list(filter(None, (self._from_shape(sizes, *item) for item in self.shapes.items())))
        formulas = formulas or list(itertools.islice(self._elementwise(sizes), 1))
        runs = [list(run) for _, run in itertools.groupby(sizes, lambda size: bool(size.terms))]
        if len(runs) > 1 or (not formulas and len(sizes) > 1):
            formulas += self._applied("Concat", runs if len(runs) > 1 else [[size] for size in sizes])
        return min(formulas, key=lambda formula: len(formula.nodes() - self.free), default=None)

    def _constant(self, numbers: Sequence[int]) -> Formula:
        return Formula("Constant", constant=numbers[0] if self.is_scalar else tuple(numbers))

    def _applied(self, op_type: str, operands: Sequence[Sequence[Size]]) -> Iterator[Formula]:
        formulas = tuple(itertools.takewhile(bool, map(self.find, operands)))
        if len(formulas) == len(operands):
            yield Formula(op_type, tuple(filter(None, formulas)))

    def _from_shape(self, sizes: Sequence[Size], shape: Sequence[Size], tensor: str) -> Formula | None:
        """Return Gather(Shape(tensor), axes) * scales + offsets, without the steps that change nothing."""
        picks = list(itertools.takewhile(bool, (_pick(size, shape) for size in sizes)))
        if len(picks) < len(sizes):
            return None
        axes, scales, offsets = zip(*filter(None, picks), strict=True)
        formula = Formula("Shape", tensor=tensor)
        if self.is_scalar or axes != tuple(range(len(shape))):
            formula = Formula("Gather", (formula, self._constant(axes)))
        if set(scales) != {1}:
            formula = Formula("Mul", (formula, self._constant(scales)))
        return Formula("Add", (formula, self._constant(offsets))) if any(offsets) else formula

    def _elementwise(self, sizes: Sequence[Size]) -> Iterator[Formula]:
        """Yield formulas that end in one op on two simpler lists of sizes."""
        for op_type, first_opset, split, neutral in _OPS:
            pairs = list(map(split, sizes))
            if self.opset >= first_opset and (all(pairs) or (any(pairs) and neutral is not None)):
                filled = [pair or (size, neutral or ZERO) for pair, size in zip(pairs, sizes, strict=True)]
                yield from self._applied(op_type, list(zip(*filled, strict=True)))
                return


def _pick(size: Size, shape: Sequence[Size]) -> tuple[int, int, int] | None:
    """Return an axis, a scale and an offset such that `size` is `shape[axis] * scale + offset`."""
    if size in shape:
        return shape.index(size), 1, 0
    if not size.terms:
        return 0, 0, size.constant
    for (axis, source), sign in itertools.product(enumerate(shape), (1, -1)):
        if source.terms and source.terms[0][0] == size.terms[0][0]:
            scale = whole_factor(Size(0, source.terms), Size(0, size.terms) * sign)
            if scale is not None:
                return axis, sign * scale, size.constant - sign * scale * source.constant
    return None


Pair = tuple[Size, Size]


def _remainder(size: Size) -> Pair | None:
    for left, right in (unknown.operands for unknown in size.unknowns if unknown.function == "floordiv"):
        for dividend in (left, right - 1 - left):  # The second is what rounding up leaves.
            if size == dividend % right:
                return dividend, right
    return None


def _difference(size: Size) -> Pair | None:
    subtracted = -polynomial(term for term in size.terms if term[1] < 0)
    return (size + subtracted, subtracted) if subtracted.terms and size != -subtracted else None


def _sum(size: Size) -> Pair | None:
    first = polynomial(size.terms[:1])
    return (first, size - first) if size.terms and first != size else None


def _product(size: Size) -> Pair | None:
    if len(size.terms) != 1 or size.constant or size == symbol(size.unknowns[0]):
        return None
    ((factors, count),) = size.terms
    return symbol(factors[0]), polynomial([(factors[1:], count)])


def _operands_of(*functions: str) -> Callable[[Size], Pair | None]:
    def split(size: Size) -> Pair | None:
        unknown = next(iter(size.unknowns), None)
        if unknown is None or unknown.function not in functions or size != symbol(unknown):
            return None
        left, right = unknown.operands
        # Div rounds toward zero, which is the same as rounding down only without negative numbers.
        return None if unknown.function == "floordiv" and not unknown.is_never_negative else (left, right)

    return split


# Each row has an op, its first opset for int64, a way to split a size into its operands, and its neutral element.
_OPS: list[tuple[str, int, Callable[[Size], Pair | None], Size | None]] = [
    ("Mod", 10, _remainder, None),
    ("Sub", 7, _difference, ZERO),
    ("Add", 7, _sum, ZERO),
    ("Mul", 7, _product, ONE),
    ("Div", 7, _operands_of("floordiv", "truncdiv"), ONE),
    ("Max", 12, _operands_of("max"), None),
    ("Min", 12, _operands_of("min"), None),
]
