"""Reading a tree of multiplications as one product, since each Keras and each optimiser brackets it differently."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad_handlers.matching.context import Context


@dataclass(frozen=True)
class Product:
    scale: float
    factors: tuple[str, ...]  # These are the names of tensors.


def scalar(context: Context, tensor: str) -> float | None:
    value = context.constant(tensor)
    return float(value) if value is not None and value.ndim == 0 and value.dtype.kind == "f" else None


def product(context: Context, tensor: str, whole: str = "", depth: int = 4) -> Product:
    """Return `tensor` as a number times other tensors. The tensor `whole` is not taken apart."""
    tensor = context.origin(tensor)
    if (value := scalar(context, tensor)) is not None:
        return Product(value, ())
    node = context.producer(tensor, "Mul", "Neg", "RealDiv")
    if node is None or tensor == whole or not depth:
        return Product(1, (tensor,))
    left = product(context, node.input[0], whole, depth - 1)
    if node.type == "Neg":
        return Product(-left.scale, left.factors)
    if node.type == "RealDiv":
        divisor = scalar(context, node.input[1])
        return Product(left.scale / divisor, left.factors) if divisor else Product(1, (tensor,))
    right = product(context, node.input[1], whole, depth - 1)
    return Product(left.scale * right.scale, left.factors + right.factors)
