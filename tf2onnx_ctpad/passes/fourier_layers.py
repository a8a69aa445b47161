"""Finding the convolutions and matrix products that compute a Fourier transform.

A quiet bin is a sum of large terms that cancel, so these layers need every bit of float32. TF32 and float16 keep 10.
They are recognised by their weights, which works on any producer's file and after any renaming. That is no proof, and
need not be: it only decides which precision a layer is given.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto, TensorProto

from tf2onnx_ctpad.ir.dependence import upstream
from tf2onnx_ctpad.ir.nodes import Array, is_kind, is_op, reads
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.canonicalize.evaluation import can_evaluate, evaluate
from tf2onnx_ctpad.shapes.traits import PRODUCTS, SELECTING, SHAPE_OPS, Kind

_SAMPLED_ROWS = 48
_FEWEST_ROUNDED = 32  # A shorter row with so few digits could be a sinusoid by chance.
_ALWAYS_READ = 1 << 22  # elements


def spectral_nodes(root: Scope) -> set[int]:
    """Return the ids of the Fourier layers, the nodes that make their signal, and the filter banks behind them."""
    layers = [node for node in root.nodes if is_fourier_layer(root, node)]
    forward = [node for node in layers if _is_forward(root, node)]
    found = set(map(id, layers))
    signals = {name for node in forward for name in node.input}
    for node in reversed(root.nodes):
        if not signals.isdisjoint(node.output) and not is_kind(node, *SHAPE_OPS):
            found.add(id(node))
            signals.update(reads(node))
    spectra = {node.output[0] for node in forward}
    for node in root.nodes:
        if spectra.isdisjoint(node.input) or is_op(node, "Log", "Shape", "Size"):
            continue
        if not is_kind(node, *PRODUCTS):
            spectra.update(node.output)
        elif any(weights.min() >= 0 for weights in _constant_operands(root, node)):  # It is a filter bank.
            found.add(id(node))
    return found


def _constant_operands(scope: Scope, node: NodeProto) -> list[Array]:
    return [value for name in node.input[:2] if (value := scope.constant(name)) is not None and value.size]


def _is_forward(scope: Scope, node: NodeProto) -> bool:
    """A forward transform turns N samples into N // 2 + 1 bins, and may give both parts of each bin."""
    constants = _constant_operands(scope, node)
    if not constants:  # tf2onnx computes the basis in the graph only for forward transforms.
        return True
    shape = constants[0].shape
    if is_kind(node, Kind.MATRIX_PRODUCT):
        bins = shape[-2] // 2 + 1
        return shape[-1] in (bins, 2 * bins)
    return is_op(node, "Conv") and shape[1] == 1


def is_fourier_layer(scope: Scope, node: NodeProto) -> bool:
    if not is_kind(node, *PRODUCTS, Kind.EINSUM):
        return False
    for name in node.input[:2]:
        if _is_computed_basis(scope, name):
            return True
        if not _is_from_weights(scope, name):
            continue
        shape = [size or 0 for size in scope.shape(name) or ()]
        long_axes = [axis for axis, size in enumerate(shape) if size >= 8]
        # This spares us reading the large layers of a network. Of N and N + 2, only one is a multiple of 4.
        is_square = len(shape) == 2 and shape[0] == shape[1] and _has_a_twin(scope, node)
        is_worth_reading = math.prod(shape) <= _ALWAYS_READ or any(size % 4 for size in shape) or is_square
        has_one_spatial_axis = sum(size > 1 for size in shape[2:]) <= 1
        if len(shape) > 1 and has_one_spatial_axis and is_worth_reading and scope.dtype(name) == TensorProto.FLOAT:
            weights = _weights(scope, name)
            if weights is not None and weights.size and any(_holds_sinusoids(weights, axis) for axis in long_axes):
                return True
    return False


def _is_from_weights(scope: Scope, name: str, depth: int = 6) -> bool:
    """Some exporters leave the window, a Transpose or a Cast of the basis in the graph."""
    node = scope.producer(name)
    if scope.is_stored(name) or node is None:
        return scope.is_stored(name)
    is_simple = depth > 0 and (can_evaluate(node) or is_op(node, "Identity"))
    return is_simple and all(_is_from_weights(scope, item, depth - 1) for item in node.input if item)


def _weights(scope: Scope, name: str) -> Array | None:
    node = scope.producer(name)
    if node is None or scope.is_stored(name):
        return scope.constant(name)
    values = [_weights(scope, item) if item else None for item in node.input]
    if any(item and value is None for item, value in zip(node.input, values, strict=True)):
        return None
    return values[0] if is_op(node, "Identity") else evaluate(node, values)


def _has_a_twin(scope: Scope, node: NodeProto) -> bool:
    """A complex transform has two square matrices, so its signal or its matrix is read by two products."""
    readers = (scope.consumers(name) for name in node.input[:2])
    return any(sum(is_kind(reader, *PRODUCTS) for reader in own) == 2 for own in readers)


def _is_computed_basis(scope: Scope, name: str, depth: int = 8) -> bool:
    """Return whether `name` is a table of cosines or sines that the graph computes from sizes and constants alone."""
    node = scope.producer(name)
    if node is None or not depth:
        return False
    if is_op(node, "Cos", "Sin"):
        return _is_from_sizes(scope, name)
    if is_op(node, "Mul", "Div"):  # It is a window, or the scale of an inverse transform.
        return any(_is_computed_basis(scope, item, depth - 1) for item in node.input) and _is_from_sizes(scope, name)
    keeps_the_table = is_kind(node, *SELECTING, Kind.CONCAT) or is_op(node, "Cast", "Neg", "Identity")
    return keeps_the_table and _is_computed_basis(scope, node.input[0], depth - 1)


def _is_from_sizes(scope: Scope, name: str) -> bool:
    return not any(scope.inputs.intersection(node.input) for node in upstream(scope, name) if not is_op(node, "Shape"))


def _holds_sinusoids(weights: Array, axis: int) -> bool:
    """Return whether the rows along `axis` are sinusoids of many frequencies. A window only scales each row."""
    rows = np.moveaxis(weights, axis, -1)
    used = np.flatnonzero(rows.any(axis=-1))  # A short window is padded with zeros.
    angles: list[float] = []
    misses = 0
    for index in np.random.default_rng(0).choice(used, min(len(used), _SAMPLED_ROWS), replace=False):
        if (cosine := _cosine_of_step(rows[np.unravel_index(index, rows.shape[:-1])])) is not None:
            angles.append(math.acos(np.clip(cosine, -1, 1)))
        elif (misses := misses + 1) > 2 + len(angles):
            return False
    # The samples of a transform lie 2 pi / N apart in this angle, and a row has at least N / 2 elements.
    return len(angles) >= misses and len(set(np.round(np.multiply(angles, min(rows.shape[-1], 300) / 3)))) >= 4


def _cosine_of_step(row: Array) -> float | None:
    """In a sinusoid, row[k - 1] + row[k + 1] = 2 cos(step) row[k]. The seam between two parts may break that."""
    is_large = np.abs(row[1:-1]) > 0.1 * np.abs(row).max()
    if not is_large.any() or not np.isfinite(row).all():
        return None
    with np.errstate(over="ignore"):
        was_float16 = len(row) >= _FEWEST_ROUNDED and (row == row.astype(np.float16)).all()
    row = row.astype(np.float64)
    estimates = (row[:-2] + row[2:])[is_large] / (2 * row[1:-1][is_large])
    cosine = float(np.sort(estimates)[len(estimates) // 2])
    agreeing = (np.abs(estimates - cosine) < (2e-3 if was_float16 else 1e-4)).sum()
    return cosine if abs(cosine) < 1.001 and agreeing >= max(3, 0.6 * len(estimates)) else None
