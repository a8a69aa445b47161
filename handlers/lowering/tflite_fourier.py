"""TFLite's one Fourier transform, and the few ops that it has for the complex result.

REAL(RESHAPE(RFFT2D(x)))  ->  Reshape(x @ cosines)
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.lowering import fourier, pairs
from tf2onnx_ctpad_handlers.lowering.framing import fitted
from tf2onnx_ctpad_handlers.matching import graphs

_READERS = ("TFL_REAL", "TFL_IMAG", "ComplexAbs", "Shape", "Cast")
_ON_EACH_PART = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Slice", "StridedSlice", "GatherV2")


@dataclass(frozen=True)
class _Real:
    """A real tensor with the operators that `pairs` uses. They add ONNX nodes."""

    graph: Graph
    name: str

    def op(self, op_type: str, *others: _Real) -> _Real:
        node = self.graph.make_node(op_type, [self.name, *(other.name for other in others)])
        return _Real(self.graph, node.output[0])

    def __add__(self, other: _Real) -> _Real:
        return self.op("Add", other)

    def __sub__(self, other: _Real) -> _Real:
        return self.op("Sub", other)

    def __mul__(self, other: _Real) -> _Real:
        return self.op("Mul", other)


def lower_complex_numbers(graph: Graph) -> bool:
    """Compute each real result of a complex tensor from its parts, and return whether there are any."""

    @functools.cache
    def parts_of(tensor: str) -> pairs.Pair:
        node = graph.get_node_by_output(tensor)
        if node.type == "RFFT2D":
            return _transformed(node)
        if node.is_const():
            value = node.get_tensor_value(as_list=False)
            return [_constant(node, part) for part in (value.real, value.imag)]
        if node.type == "Cast" and graph.get_dtype(node.input[0]) == TensorProto.FLOAT:
            x = _Real(graph, node.input[0])
            return [x, x - x]
        if node.type == "Mul":
            return pairs.multiply(parts_of(node.input[0]), parts_of(node.input[1]))
        if node.type in _ON_EACH_PART:
            return [_on_one_part(node, part) for part in parts_of(node.input[0])]
        raise LayerError(node.name, f"this {node.type} cannot be converted on complex numbers in a TFLite model")

    readers = [node for node in graph.get_nodes() if node.type in _READERS]
    readers = [node for node in readers if graph.get_dtype(node.output[0]) != TensorProto.COMPLEX64]
    readers = [node for node in readers if graph.get_dtype(node.input[0]) == TensorProto.COMPLEX64]
    for node in readers:
        value = parts_of(node.input[0])
        if node.type in ("Shape", "Cast"):  # A cast keeps the real part.
            graph.replace_input(node, node.input[0], value[0].name, 0)
        else:
            result = _magnitude(node, value) if node.type == "ComplexAbs" else value[node.type == "TFL_IMAG"]
            graphs.become(node, "Identity", [result.name])
    return bool(readers)


def _magnitude(node: Node, value: pairs.Pair) -> _Real:
    """This is `pairs.magnitude` in ONNX's ops."""
    first, second = (part.op("Abs") for part in value)
    larger = first.op("Max", second)
    tiny, one = (_constant(node, np.array(number)) for number in (np.finfo(np.float32).tiny, 1))
    ratio = first.op("Min", second).op("Div", larger.op("Max", tiny))
    result: _Real = larger * (ratio * ratio + one).op("Sqrt")
    return result


def _constant(node: Node, value: Array) -> _Real:
    return _Real(node.graph, graphs.add_constant(node, np.asarray(value, np.float32, order="C")))


def _on_one_part(node: Node, part: _Real) -> _Real:
    types = {"shapes": node.output_shapes, "dtypes": [TensorProto.FLOAT], "skip_conversion": node.need_skip()}
    return _Real(
        node.graph, node.graph.make_node(node.type, [part.name, *node.input[1:]], dict(node.attr), **types).output[0]
    )


def _transformed(node: Node) -> pairs.Pair:
    lengths = graphs.constant(node.graph, node.input[1])
    if lengths is None or lengths.max() > fourier.LONGEST:
        raise LayerError(node.name, f"this RFFT2D needs a fixed length of at most {fourier.LONGEST}")
    height, width = lengths.tolist()
    sizes = (node.graph.get_shape(node.input[0]) or [-1, -1])[-2:]
    rows, columns = (size if size > 0 else length for size, length in zip(sizes, (height, width), strict=True))

    def basis(length: int, bins: int, samples: int) -> list[Array]:
        """TFLite cuts or pads its input to the transform's length."""
        return [fitted(part.T, samples) for part in fourier.fixed_basis(length, bins)]

    x = [_Real(node.graph, node.input[0])]
    value = pairs.multiply(x, [_constant(node, part.T) for part in basis(width, width // 2 + 1, columns)], _product)
    if height == rows == 1:  # This is how TFLite spells a transform along one axis.
        return value
    return pairs.multiply([_constant(node, part) for part in basis(height, height, rows)], value, _product)


def _product(left: _Real, right: _Real) -> _Real:
    return left.op("MatMul", right)
