"""Gelu, which becomes exactly the nodes that onnxruntime fuses into one. TFLite has it as a single op.

0.5 * x * Erfc(-x / sqrt(2))  ->  x * (Erf(x / sqrt(2)) + 1) * 0.5
"""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx import TensorProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching.context import Context, Idiom, NearMiss
from tf2onnx_ctpad_handlers.matching.products import product
from tf2onnx_ctpad_handlers.ops.activations import emit_formula
from tf2onnx_ctpad_handlers.ops.op import Op


def _pattern(context: Context, erfc: Node) -> None:
    if erfc.type == "TFL_GELU":
        context.replace(erfc, erfc.input, bool(erfc.get_attr_value("approximate")))
        return
    dtype = context.graph.get_dtype(erfc.output[0])
    if dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise NearMiss("onnxruntime has Erf only in float32 and float16")
    tolerance = 1e-6 if dtype == TensorProto.FLOAT else 1e-3
    readers = context.readers(erfc.output[0])
    readers += [later for reader in readers for later in context.readers(reader.output[0])]
    for depth in (1, 2, 3):  # x may be a product itself.
        argument = product(context, erfc.input[0], depth=depth)
        if len(argument.factors) != 1 or not math.isclose(argument.scale, -math.sqrt(0.5), rel_tol=tolerance):
            continue
        (x,) = argument.factors
        for node in readers:
            whole = product(context, node.output[0], whole=x)
            if whole.scale == 0.5 and sorted(whole.factors) == sorted([x, erfc.output[0]]):
                context.replace(node, [x], False)
                return
    raise NearMiss("it is not part of 0.5 * x * erfc(-x / sqrt(2))")


def _exact(build: Builder, x: str, number: Callable[[float], str]) -> str:
    gate = build.op("Add", build.op("Erf", build.op("Div", x, number(math.sqrt(2)))), number(1))
    return build.op("Mul", build.op("Mul", x, gate), number(0.5))


def _approximate(build: Builder, x: str, number: Callable[[float], str]) -> str:
    cubic = build.op("Add", x, build.op("Mul", build.op("Pow", x, number(3)), number(0.044715)))
    gate = build.op("Add", build.op("Tanh", build.op("Mul", cubic, number(math.sqrt(2 / math.pi)))), number(1))
    return build.op("Mul", build.op("Mul", x, number(0.5)), gate)


def _emit(op: Op, is_approximate: bool) -> None:
    emit_formula(_approximate if is_approximate else _exact, op, in_float32=False)


IDIOM = Idiom("gelu", ("Erfc", "TFL_GELU"), _pattern, _emit)
