"""Naming the dynamic axes of a model's inputs and outputs.

Runtimes take two axes of one name to be equal, so a name is shared only where that is proved.
"""

from __future__ import annotations

import re

from onnx import GraphProto, TensorShapeProto

from tf2onnx_ctpad.ir.axes import concatenated_sizes, input_roles, sizes_with, symbols_in
from tf2onnx_ctpad.ir.build import UniqueNames
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.sizes import ScopeSizes
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.shapes.expressions import Size, whole_factor


def name_axes(root: Scope, job: Job) -> None:
    assert isinstance(root.body, GraphProto)
    roles = input_roles(root)
    sizes = sizes_with(root, _equal_to_inputs(root, root.sizes, list(roles)))
    equal = _equal_to_inputs(root, sizes, list(roles))
    taken = UniqueNames(set())
    names: dict[Size, str] = {}

    def wish(tensor: str, axis: int, size: Size) -> str:
        for other, own in equal.items():
            if own in names and (factor := whole_factor(other, size)):
                return f"{names[own]}_x{factor}"
        if size in roles and roles[size] not in names.values():
            return roles[size]
        kinds = {roles.get(item) for item in symbols_in(size)}
        role = (kinds.pop() if len(kinds) == 1 else None) or f"axis{axis}"
        return f"{_identifier(tensor) if tensor in root.inputs else 'output'}_{role}"

    for value in (*root.body.input, *root.body.output):
        shape, stored = sizes.shape(value.name), value.type.tensor_type.shape.dim
        if not value.type.HasField("tensor_type") or not shape or len(stored) not in (0, len(shape)):
            continue
        stored.extend(TensorShapeProto.Dimension() for _ in shape[len(stored) :])
        for axis, (dim, size) in enumerate(zip(stored, shape, strict=True)):
            if size.value is not None:
                dim.dim_value = size.value
            elif not dim.HasField("dim_value"):
                size = equal.get(size, size)
                dim.dim_param = names[size] = names.get(size) or taken.fresh(wish(value.name, axis, size))


def _equal_to_inputs(root: Scope, sizes: ScopeSizes, symbols: list[Size]) -> dict[Size, Size]:
    """Map each size to the first of the inputs' `symbols` that a Concat needs it to equal."""
    first = {size: size for size in symbols}
    for node in root.nodes if symbols else ():
        for column in concatenated_sizes(sizes, node):
            if joined := {first[size] for size in column if size in first}:
                chosen = min(joined, key=symbols.index)
                first = {size: chosen if other in joined else other for size, other in first.items()}
                first |= {size: chosen for size in sorted(column, key=str) if size.value is None}
    return first


def _identifier(tensor: str) -> str:
    """ONNX asks for the names of sizes to be identifiers of C."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", tensor.removesuffix(":0")).strip("_")
    return name if name[:1].isalpha() else f"tensor_{name}"
