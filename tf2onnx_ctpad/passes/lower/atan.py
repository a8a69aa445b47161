"""The arctangent as a polynomial, since the CUDA provider has no Atan."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.patterns import P
from tf2onnx_ctpad.ir.rules import Ops, rule
from tf2onnx_ctpad.ir.values import Value


@rule(P.Atan("x"), dtypes=[TensorProto.FLOAT], opset=9)
def expand_atan(op: Ops, x: Value) -> str:
    return arctangent(op, x, x.dtype)


def arctangent(build: Builder, x: str, dtype: int) -> str:
    angle = first_quadrant(build, build.op("Abs", x), build.number(1, dtype), dtype)
    return build.op("Mul", angle, build.op("Sign", x))


def first_quadrant(build: Builder, y: str, x: str, dtype: int) -> str:
    """Return the angle of a point whose coordinates are not negative. That of the origin is 0."""
    number, is_double = functools.partial(build.number, dtype=dtype), dtype == TensorProto.DOUBLE
    is_steep = build.op("Greater", y, x)
    larger = build.op("Max", build.op("Where", is_steep, y, x), number(2.3e-308 if is_double else 1.2e-38))
    t = build.op("Div", build.op("Where", is_steep, x, y), larger)
    angle = build.op("Mul", t, build.polynomial(build.op("Mul", t, t), _quotient(19 if is_double else 8), dtype))
    return build.op("Where", is_steep, build.op("Sub", number(math.pi / 2), angle), angle)


@functools.cache
def _quotient(degree: int) -> list[float]:
    """Return a polynomial p with atan(t) = t * p(t * t) between 0 and 1."""
    fitted = np.polynomial.Chebyshev.interpolate(lambda s: np.arctan(s**0.5) / s**0.5, degree, [0, 1])
    return [float(value) for value in fitted.convert(kind=np.polynomial.Polynomial).coef]
