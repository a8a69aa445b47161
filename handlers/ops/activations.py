"""Elementwise functions that ONNX or the CUDA provider lacks, in forms that keep their relative accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.passes.lower.atan import arctangent, first_quadrant
from tf2onnx_ctpad_handlers.ops.op import Op

Formula = Callable[[Builder, str, Callable[[float], str]], str]


def emit_formula(formula: Formula, op: Op, in_float32: bool = True) -> None:
    """Compute `op` by `formula`, which gets the builder, the input, and a function that makes constants."""
    if op.build.opset < 9:
        op.refuse("needs opset 9 or later")
    dtype = _working_type(op) if in_float32 else op.dtype()
    value = formula(op.build, op.cast(0, dtype), functools.partial(op.build.number, dtype=dtype))
    op.build.nodes[-1].name = op.node.name
    op.finish(value if dtype == op.dtype() else op.build.cast(value, op.dtype()))


def expm1(op: Op) -> None:
    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        half = build.op("Tanh", build.op("Mul", x, number(0.5)))
        return build.op("Mul", half, build.op("Add", build.op("Exp", x), number(1)))

    emit_formula(formula, op)


def log1p(op: Op) -> None:
    """Emit log(1 + x), less the first-order effect of the rounding in 1 + x."""

    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        rounded = build.op("Add", x, number(1))
        plain = build.op("Log", rounded)
        excess = build.op("Div", build.op("Sub", build.op("Sub", rounded, number(1)), x), rounded)
        is_small = build.op("Less", build.op("Abs", x), number(0.5))
        return build.op("Where", is_small, build.op("Sub", plain, excess), plain)

    emit_formula(formula, op)


def erfc(op: Op) -> None:
    """Emit a fitted exponential, since 1 - Erf would lose all digits of the tail."""
    coefficients = _erfc_exponent(22 if op.dtype() == TensorProto.DOUBLE else 10)

    def formula(build: Builder, x: str, number: Callable[[float], str]) -> str:
        t = build.op("Div", number(2), build.op("Add", build.op("Abs", x), number(2)))
        exponent = build.polynomial(build.op("Sub", t, number(0.5)), coefficients, _working_type(op))
        tail = build.op("Mul", t, build.op("Exp", build.op("Sub", exponent, build.op("Mul", x, x))))
        return build.op("Where", build.op("Less", x, number(0)), build.op("Sub", number(2), tail), tail)

    emit_formula(formula, op)


def atan(op: Op) -> None:
    """Runtimes have Atan for float32 alone."""
    if op.dtype() == TensorProto.FLOAT:
        op.finish(op.main("Atan", op.inputs[0]))
    else:
        emit_formula(lambda build, x, _: arctangent(build, x, _working_type(op)), op)


def _working_type(op: Op) -> int:
    return TensorProto.FLOAT if op.dtype() == TensorProto.FLOAT16 else op.dtype()


def atan2(op: Op) -> None:
    def formula(build: Builder, y: str, number: Callable[[float], str]) -> str:
        x = op.cast(1, _working_type(op))
        angle = first_quadrant(build, build.op("Abs", y), build.op("Abs", x), _working_type(op))
        angle = build.op("Where", has_sign_bit(build, x, number(0)), build.op("Sub", number(math.pi), angle), angle)
        return build.op("Where", has_sign_bit(build, y, number(0)), build.op("Neg", angle), angle)

    emit_formula(formula, op)


def has_sign_bit(build: Builder, x: str, zero: str) -> str:
    """Return whether `x` is negative or -0, which its reciprocal tells from 0."""
    return build.op("Less", build.op("Add", x, build.op("Reciprocal", x)), zero)


@functools.cache
def _erfc_exponent(degree: int) -> list[float]:
    """Return a polynomial p with erfc(x) = t * exp(p(t - 1/2) - x * x), where t = 2 / (2 + x), fitted up to x = 26."""
    t = 0.535 + 0.465 * np.cos(np.linspace(0, np.pi, 200))
    values = [math.log(math.erfc(x) / step) + x * x for x, step in zip(2 / t - 2, t, strict=True)]
    fitted = np.polynomial.Chebyshev.fit(t - 0.5, values, degree)
    return [float(value) for value in fitted.convert(kind=np.polynomial.Polynomial).coef]
