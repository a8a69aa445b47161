"""Elementwise functions that ONNX lacks, in forms that keep their relative accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.graph.build import Builder
from tf2onnx_ctpad_handlers.ops.op import Op

Formula = Callable[[Builder, str, Callable[[float], str]], str]


def _elementwise(formula: Formula, op: Op, widens: bool = True) -> None:
    """`formula` gets the builder, the input, and a maker of constants of the input's type."""
    if op.build.opset < 9:
        op.refuse("needs opset 9 or later")
    dtype = TensorProto.FLOAT if widens and op.dtype() == TensorProto.FLOAT16 else op.dtype()
    value = formula(op.build, op.cast(0, dtype), functools.partial(op.build.number, dtype=dtype))
    op.build.nodes[-1].name = op.node.name
    op.finish(value if dtype == op.dtype() else op.build.cast(value, op.dtype()))


def gelu(op: Op) -> None:
    """Exactly the nodes that onnxruntime fuses into one."""

    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        gate = build.op("Add", build.op("Erf", build.op("Div", x, number(math.sqrt(2)))), number(1))
        return build.op("Mul", build.op("Mul", x, gate), number(0.5))

    def approximation(build: Builder, x: str, number: Callable[[float], str]) -> str:
        cubic = build.op("Add", x, build.op("Mul", build.op("Pow", x, number(3)), number(0.044715)))
        gate = build.op("Add", build.op("Tanh", build.op("Mul", cubic, number(math.sqrt(2 / math.pi)))), number(1))
        return build.op("Mul", build.op("Mul", x, number(0.5)), gate)

    _elementwise(approximation if op.attribute("approximate") else formula, op, widens=False)


def expm1(op: Op) -> None:
    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        half = build.op("Tanh", build.op("Mul", x, number(0.5)))
        return build.op("Mul", half, build.op("Add", build.op("Exp", x), number(1)))

    _elementwise(formula, op)


def log1p(op: Op) -> None:
    """log(1 + x), less the first-order effect of the rounding in 1 + x."""

    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        rounded = build.op("Add", x, number(1))
        plain = build.op("Log", rounded)
        excess = build.op("Div", build.op("Sub", build.op("Sub", rounded, number(1)), x), rounded)
        is_small = build.op("Less", build.op("Abs", x), number(0.5))
        return build.op("Where", is_small, build.op("Sub", plain, excess), plain)

    _elementwise(formula, op)


def erfc(op: Op) -> None:
    """1 - Erf would lose all digits of the tail."""
    coefficients = _erfc_exponent(22 if op.dtype() == TensorProto.DOUBLE else 10)

    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        t = build.op("Div", number(2), build.op("Add", build.op("Abs", x), number(2)))
        centred = build.op("Sub", t, number(0.5))
        exponent = number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            exponent = build.op("Add", build.op("Mul", exponent, centred), number(coefficient))
        tail = build.op("Mul", t, build.op("Exp", build.op("Sub", exponent, build.op("Mul", x, x))))
        return build.op("Where", build.op("Less", x, number(0)), build.op("Sub", number(2), tail), tail)

    _elementwise(formula, op)


@functools.cache
def _erfc_exponent(degree: int) -> list[float]:
    """A polynomial p with erfc(x) = t * exp(p(t - 1/2) - x * x), where t = 2 / (2 + x), fitted up to x = 26."""
    t = 0.535 + 0.465 * np.cos(np.linspace(0, np.pi, 200))
    values = [math.log(math.erfc(x) / step) + x * x for x, step in zip(2 / t - 2, t, strict=True)]
    fitted = np.polynomial.Chebyshev.fit(t - 0.5, values, degree)
    return [float(value) for value in fitted.convert(kind=np.polynomial.Polynomial).coef]


def sign_bit(op: Op) -> None:
    """The reciprocal tells -0 from 0."""
    build = op.build
    x = op.inputs[0]
    op.finish(op.main("Less", build.op("Add", x, build.op("Reciprocal", x)), build.number(0, op.dtype())))
