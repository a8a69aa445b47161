"""Einsum as Transposes and one MatMul, with no arithmetic on sizes.

    Einsum("btc,chd->bthd", x, w)    ->  Reshape(MatMul(x, Reshape(w, [c, h * d])), [0, 0, h, d])
    Einsum("bqhd,bkhd->bhqk", q, k)  ->  MatMul(Transpose(q), Transpose(k))

Each axis has a label. A *batch* label is in both operands and in the result, a *contracted* one is in both operands
only, and a *free* one is in one operand and in the result.
"""

from __future__ import annotations

import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op

Sizes = Mapping[str, int]  # It has the labels whose sizes are fixed.


@dataclass(frozen=True)
class _Operand:
    name: str
    labels: list[str]

    def arranged(self, build: Builder, labels: list[str], least_rank: int = 0) -> tuple[str, int]:
        """Return the tensor with its axes in the order of `labels`, and its rank.

        It gets a unit axis for each label that it lacks, except for the leading ones, which broadcasting adds.
        """
        labels = labels[min([len(labels) - least_rank, *map(labels.index, self.labels)]) :]
        value = build.transpose(self.name, [self.labels.index(label) for label in labels if label in self.labels])
        return build.unsqueeze(value, [i for i, label in enumerate(labels) if label not in self.labels]), len(labels)

    def summed_to(self, build: Builder, kept: Sequence[str]) -> _Operand:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        name = build.reduce("ReduceSum", self.name, axes, keepdims=False) if axes else self.name
        return _Operand(name, [label for label in self.labels if label in kept])


def einsum(op: Op) -> None:
    before, _, after = op.attribute("equation").partition("->")
    shapes = [op.shape(index) for index in range(len(op.inputs))]
    if None in shapes or any(len(set(term)) < len(term) for term in (f"{before},{after}").replace(".", "").split(",")):
        _leave_to_stock(op)  # It has an operand of unknown rank, or takes or makes a diagonal.
        return
    operands: list[_Operand] = []
    sizes: dict[str, int] = {}
    for name, term, shape in zip(op.inputs, before.split(","), shapes, strict=True):
        operands.append(_Operand(name, _labels(term, len(shape or ()))))
        for label, size in zip(operands[-1].labels, shape or (), strict=True):
            if size and size >= sizes.get(label, 0):
                sizes[label] = size
    dotted = {label for operand in operands for label in operand.labels if label.startswith(".")}
    result = _labels(after, len(after.replace(".", "")) + len(dotted))
    for index, operand in enumerate(operands):
        others = [label for other in operands if other is not operand for label in other.labels]
        operands[index] = operand.summed_to(op.build, [*result, *others])
    value = operands[0] if len(operands) == 1 else _product(op, operands[0], operands[1], result, sizes)
    op.finish(value.arranged(op.build, result)[0])


def _labels(term: str, rank: int) -> list[str]:
    """Return a label for each axis. Those of an ellipsis are numbered from the back, as broadcasting pairs them."""
    head, dots, tail = term.partition("...")
    return [*head, *(f".{index}" for index in range(rank - len(head + tail), 0, -1) if dots), *tail]


def _product(op: Op, left: _Operand, right: _Operand, result: list[str], sizes: Sizes) -> _Operand:
    build = op.build
    if set(left.labels) <= set(result):  # Nothing is contracted.
        return _Operand(op.main("Mul", *(side.arranged(build, result)[0] for side in (left, right))), result)
    if _is_better_swapped(op, left, right, result):
        left, right = right, left
    contracted = [label for label in left.labels if label not in result]
    batch = [label for label in result if label in left.labels and label in right.labels]
    rows, columns = (
        [label for label in result if label in side.labels and label not in batch] for side in (left, right)
    )

    # Only axes of fixed sizes are merged into the matrices' columns. MatMul broadcasts over all other free axes.
    merged = columns if all(map(sizes.get, columns)) else columns[-1:]
    leading = [label for label in result if label not in (*rows[-1:], *merged)]
    row, column = rows[-1:] or ["row"], merged or ["column"]
    first = _merged_at_the_back(build, left, [*leading, *row], contracted, sizes)
    if len(contracted) == 1:
        second = _merged_at_the_back(build, right, [*leading, *contracted], column, sizes)
    else:
        second = _matrices_of(build, right, leading, contracted, column, sizes)
    value = op.main("MatMul", first, second)
    if len(column) > 1:
        value = build.reshape(value, [*[0] * (len(leading) + 1), *(sizes[label] for label in column)])
    return _without_units(build, _Operand(value, [*leading, *row, *column]), result)


def _is_better_swapped(op: Op, left: _Operand, right: _Operand, result: list[str]) -> bool:
    """Weights go on the right. Otherwise the right operand is the one that gives the result's last axis."""
    if (op.constant(0) is None) != (op.constant(1) is None):
        return op.constant(1) is None
    return bool(result) and result[-1] in left.labels and result[-1] not in right.labels


def _size_of(labels: Sequence[str], sizes: Sizes) -> int:
    """Return the size of merged axes as a Reshape takes it."""
    return math.prod(sizes.get(label, 0) for label in labels) or -1


def _merged_at_the_back(build: Builder, operand: _Operand, kept: list[str], merged: list[str], sizes: Sizes) -> str:
    value, rank = operand.arranged(build, [*kept, *merged], len(merged) + 1)
    return build.reshape(value, [*[0] * (rank - len(merged)), _size_of(merged, sizes)]) if len(merged) > 1 else value


def _matrices_of(
    build: Builder, operand: _Operand, leading: list[str], rows: list[str], columns: list[str], sizes: Sizes
) -> str:
    """Arrange the right operand, with several axes merged into its matrices' rows."""
    width = _size_of(columns, {"column": 1, **sizes})
    if width > 0:
        value, rank = operand.arranged(build, [*leading, *rows, *columns], len(rows) + len(columns))
        return build.reshape(value, [*[0] * (rank - len(rows) - len(columns)), _size_of(rows, sizes), width])
    # A Reshape can keep a dynamic size only if it merges no axes before it.
    value, rank = operand.arranged(build, [*leading, *columns, *rows], len(rows) + 1)
    kept = rank - len(rows)
    value = build.reshape(value, [*[0] * kept, _size_of(rows, sizes)])
    return build.transpose(value, [*range(kept - 1), kept, kept - 1])


def _without_units(build: Builder, operand: _Operand, result: list[str]) -> _Operand:
    units = [axis for axis, label in enumerate(operand.labels) if label not in result]
    return _Operand(build.squeeze(operand.name, units), [label for label in operand.labels if label in result])


def _leave_to_stock(op: Op) -> None:
    """Stock lower-cases the equation, so each capital first gets a lower-case letter that is not in use."""
    equation = op.attribute("equation")
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    unused = sorted(set(string.ascii_lowercase) - set(equation))
    if len(capitals) > len(unused):
        op.refuse("names more than 26 axes")
    op.node.set_attr("equation", equation.translate(str.maketrans(dict(zip(capitals, unused, strict=False)))))
    op.leave_to_stock()
