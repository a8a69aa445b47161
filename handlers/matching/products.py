"""Reading a tree of multiplications as one product, since each Keras and each optimiser brackets it differently."""

from __future__ import annotations

from dataclasses import dataclass

from tf2onnx_ctpad_handlers import Graph
from tf2onnx_ctpad_handlers.editing import constant, producer


@dataclass(frozen=True)
class Product:
    scale: float
    factors: tuple[str, ...]  # tensors


def scalar(graph: Graph, tensor: str) -> float | None:
    value = constant(graph, tensor)
    return float(value) if value is not None and value.ndim == 0 and value.dtype.kind == "f" else None


def origin(graph: Graph, tensor: str) -> str:
    """`tensor` before any Identity."""
    node = graph.get_node_by_output(tensor)
    return origin(graph, node.input[0]) if node is not None and node.type in ("Identity", "StopGradient") else tensor


def product(graph: Graph, tensor: str, whole: str = "", depth: int = 4) -> Product:
    """The tensor `whole` is not taken apart."""
    tensor = origin(graph, tensor)
    if (value := scalar(graph, tensor)) is not None:
        return Product(value, ())
    node = producer(graph, tensor)
    if node is None or tensor == whole or not depth or node.type not in ("Mul", "Neg", "RealDiv"):
        return Product(1, (tensor,))
    left = product(graph, node.input[0], whole, depth - 1)
    if node.type == "Neg":
        return Product(-left.scale, left.factors)
    if node.type == "RealDiv":
        divisor = scalar(graph, node.input[1])
        return Product(left.scale / divisor, left.factors) if divisor else Product(1, (tensor,))
    right = product(graph, node.input[1], whole, depth - 1)
    return Product(left.scale * right.scale, left.factors + right.factors)
