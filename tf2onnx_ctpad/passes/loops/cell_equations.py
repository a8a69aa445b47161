"""Reading a loop's body as the equations of an LSTM, a GRU or a plain recurrent cell.

Cells split, join and order their weights in many ways. So each gate is multiplied out as an affine function of the
step's input and the state, and the update of the state as a polynomial in the gates.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from tf2onnx_ctpad.ir.nodes import Array, attribute, is_op
from tf2onnx_ctpad.ir.operands import filling, integers, sliced_axes
from tf2onnx_ctpad.ir.scope import Scope

Polynomial = dict[tuple[str, ...], float]  # It has the coefficient of each sorted product of tensors.
_MOST_NODES = 100


class NotACell(Exception):
    """The body is not proved to be a cell that the CUDA provider has a kernel for."""


def require(condition: object) -> None:
    if not condition:
        raise NotACell


@dataclass(frozen=True)
class Affine:
    """The sum of `tensor @ matrix` for each of `matrices`, plus a bias. Each tensor has a row for each sample."""

    matrices: Mapping[str, Array]
    bias: Array

    def mapped(self, function: Callable[[Array], Array]) -> Affine:
        return Affine({name: function(matrix) for name, matrix in self.matrices.items()}, function(self.bias))

    def matrix(self, name: str, rows: int) -> Array:
        return self.matrices.get(name, np.zeros((rows, len(self.bias))))

    def __add__(self, other: Affine) -> Affine:
        require(len(self.bias) == len(other.bias))
        names = {*self.matrices, *other.matrices}
        matrices = {name: np.asarray(self.matrices.get(name, 0) + other.matrices.get(name, 0)) for name in names}
        return Affine(matrices, self.bias + other.bias)


@dataclass(frozen=True)
class Cell:
    op_type: str
    gates: list[Affine]  # They are in ONNX's order, and read only the step's input and the state.
    states: list[str]
    inner_bias: Array | None = None  # A GRU adds this one before its reset gate.


class CellReader:
    def __init__(self, body: Scope, x: str, width: int, units: int) -> None:
        """`x` is the step's input, which has `width` columns. Every state has `units` columns."""
        require(len(body.nodes) <= _MOST_NODES)
        self._body, self._x, self._width, self._units = body, x, width, units
        self._affine: dict[str, Affine] = {}

    def simple(self, h: str, next_h: str) -> Cell:
        """h' = tanh(x W + h R + b)"""
        return Cell("RNN", [self._gate(next_h, "Tanh", h)], [h])

    def lstm(self, h: str, next_h: str, c: str, next_c: str) -> Cell:
        """c' = f * c + i * g, and h' = o * tanh(c')"""
        terms = self._polynomial(next_c)
        require(list(terms.values()) == [1, 1])
        kept, written = sorted(terms, key=lambda factors: c not in factors)
        forget = self._other(kept, c)
        candidate, enter = self._tanh_and_other(written)
        ((factors, scale),) = self._single_term(next_h)
        squashed, show = self._tanh_and_other(factors)
        require(scale == 1 and self._polynomial(self._node(squashed, "Tanh").input[0]) == terms)
        gates = [self._gate(name, "Sigmoid", h) for name in (enter, show, forget)]
        return Cell("LSTM", [*gates, self._gate(candidate, "Tanh", h)], [h, c])

    def gru(self, h: str, next_h: str) -> Cell:
        """h' = z * h + (1 - z) * n, and n = tanh(x W + b + r * (h R + inner bias))"""
        terms = self._polynomial(next_h)
        new, update = self._tanh_and_other(tuple({name for factors in terms for name in factors} - {h}))
        with_h, with_new = tuple(sorted((update, h))), tuple(sorted((update, new)))
        is_complement = terms == {(h,): 1, with_h: -1, with_new: 1}  # That gate is 1 - z, or the sigmoid of -a.
        require(is_complement or terms == {(new,): 1, with_h: 1, with_new: -1})
        outer = self._affine_of(self._node(new, "Tanh").input[0])
        products = [name for name, matrix in outer.matrices.items() if name != self._x and matrix.any()]
        require(len(products) == 1 and np.array_equal(outer.matrices[products[0]], np.eye(self._units)))
        reset, inner = sorted(self._node(products[0], "Mul").input, key=lambda name: not self._is(name, "Sigmoid"))
        hidden = self._affine_of(inner)
        require(len(hidden.bias) == self._units and self._reads_only(hidden, h))
        candidate = Affine({self._x: outer.matrix(self._x, self._width), h: hidden.matrix(h, self._units)}, outer.bias)
        first = self._gate(update, "Sigmoid", h).mapped(np.negative if is_complement else np.positive)
        return Cell("GRU", [first, self._gate(reset, "Sigmoid", h), candidate], [h], hidden.bias)

    def is_same(self, first: str, second: str) -> bool:
        return self._polynomial(first) == self._polynomial(second)

    def _is(self, name: str, op_type: str) -> bool:
        return self._body.defines(name) and is_op(self._body.producer(name), op_type)

    def _node(self, name: str, op_type: str) -> NodeProto:
        while self._is(name, "Identity") and (identity := self._body.producer(name)) is not None:
            name = identity.input[0]
        node = self._body.producer(name)
        if node is None or not self._is(name, op_type):
            raise NotACell
        return node

    def _other(self, factors: tuple[str, ...], name: str) -> str:
        require(len(factors) == 2 and name in factors)
        return factors[factors[0] == name]

    def _tanh_and_other(self, factors: tuple[str, ...]) -> tuple[str, str]:
        first = next((name for name in factors if self._is(name, "Tanh")), "")
        return first, self._other(factors, first)

    def _single_term(self, name: str) -> list[tuple[tuple[str, ...], float]]:
        terms = list(self._polynomial(name).items())
        require(len(terms) == 1)
        return terms

    def _reads_only(self, affine: Affine, *names: str) -> bool:
        return all(name in names or not matrix.any() for name, matrix in affine.matrices.items())

    def _gate(self, name: str, activation: str, h: str) -> Affine:
        affine = self._affine_of(self._node(name, activation).input[0])
        require(len(affine.bias) == self._units and self._reads_only(affine, self._x, h))
        return affine

    def _polynomial(self, name: str, depth: int = 8) -> Polynomial:
        value = self._body.constant(name)
        if value is not None and value.size == 1 and value.ndim <= 2:
            return {(): float(value.item())}
        node = self._body.producer(name) if self._body.defines(name) and depth else None
        if node is None or not is_op(node, "Identity", "Neg", "Add", "Sub", "Mul"):
            return {(name,): 1}
        operands = [self._polynomial(operand, depth - 1) for operand in node.input]
        terms: Polynomial = defaultdict(float)
        if is_op(node, "Mul"):
            require(len(operands[0]) * len(operands[1]) <= 8)
            for left, a in operands[0].items():
                for right, b in operands[1].items():
                    terms[tuple(sorted(left + right))] += a * b
        else:
            signs = {"Neg": [-1], "Sub": [1, -1]}.get(node.op_type, [1, 1])
            for sign, operand in zip(signs, operands, strict=False):
                for factors, count in operand.items():
                    terms[factors] += sign * count
        return {factors: count for factors, count in terms.items() if count}

    def _affine_of(self, name: str) -> Affine:
        if name not in self._affine:
            node = self._body.producer(name) if self._body.defines(name) and name != self._x else None
            found = None if node is None else self._affine_result(node, name)
            width = self._width if name == self._x else self._units  # The callers check what any other tensor is.
            self._affine[name] = found or Affine({name: np.eye(width)}, np.zeros(width))
        return self._affine[name]

    def _affine_result(self, node: NodeProto, name: str) -> Affine | None:
        constants = [self._body.constant(operand) for operand in node.input]
        if is_op(node, "Identity"):
            return self._affine_of(node.input[0])
        if is_op(node, "Add"):
            first, second = sorted(node.input, key=self._body.is_stored)
            return self._plus(self._affine_of(first), second)
        if is_op(node, "Mul"):  # At inference, Keras 2 multiplies by dropout masks of ones.
            kept = [operand for operand in node.input if filling(self._body, operand) != 1]
            return self._affine_of(kept[0]) if len(kept) == 1 else None
        if is_op(node, "MatMul", "Gemm") and constants[1] is not None:
            data = self._affine_of(node.input[0])
            weights = constants[1].T if attribute(node, "transB", 0) else constants[1]
            require(weights.ndim == 2 and len(weights) == len(data.bias) and not attribute(node, "transA", 0))
            require(attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1)
            product = data.mapped(lambda matrix: matrix @ weights)
            return self._plus(product, node.input[2]) if any(node.input[2:]) else product
        if is_op(node, "Concat"):
            require(attribute(node, "axis") in (1, -1))
            parts = list(map(self._affine_of, node.input))
            rows = {source: len(matrix) for part in parts for source, matrix in part.matrices.items()}
            joined = {
                source: np.hstack([part.matrix(source, count) for part in parts]) for source, count in rows.items()
            }
            return Affine(joined, np.hstack([part.bias for part in parts]))
        if is_op(node, "Split", "Slice"):
            whole = self._affine_of(node.input[0])
            columns = self._columns(node, name, len(whole.bias))
            return whole.mapped(lambda matrix: matrix[..., columns])
        return None

    def _plus(self, affine: Affine, name: str) -> Affine:
        bias = self._body.constant(name)
        if bias is None:
            return affine + self._affine_of(name)
        require(bias.shape in ((), (1,), (len(affine.bias),), (1, len(affine.bias))))
        return Affine(affine.matrices, affine.bias + bias.ravel())

    def _columns(self, node: NodeProto, name: str, width: int) -> slice:
        """Return the columns that a Slice, or the output `name` of a Split, takes."""
        if is_op(node, "Slice"):
            axes = sliced_axes(self._body, node, 2) or {}
            bounds = axes.get(1)
            if bounds is None or len(axes) > 1:
                raise NotACell
            return slice(bounds.start, bounds.end)
        sizes, count = integers(self._body, node, "split", 1), len(node.output)
        require(attribute(node, "axis", 0) in (1, -1) and sizes is not None and (sizes or width % count == 0))
        sizes, index = sizes or [width // count] * count, list(node.output).index(name)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))
