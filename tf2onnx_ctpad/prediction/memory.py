"""An estimate of the memory that one run takes."""

from __future__ import annotations

import math
import re

from onnx import TensorProto, helper

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import attribute, is_kind, is_transposed_convolution, reads
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.sizes import ScopeSizes
from tf2onnx_ctpad.shapes.traits import Kind

DEFAULT_MEMORY = "2G"
_SLACK = 2.5  # onnxruntime's arena grows in steps, its convolutions reorder their tensors, and we copy each tile.
_CHANNEL_BLOCK = 16  # On a CPU, onnxruntime fills the channels of its 2D layers up to a multiple of this.
_PROGRAM_BYTES = 250 << 20


def parse_memory(given: str | int) -> int:
    found = re.fullmatch(r"(?i)\s*(\d*\.?\d+(?:e\+?\d+)?)\s*([KMGT]?)(?:i?B)?\s*", str(given))
    if not found or not float(found[1]) or (isinstance(given, str) and not found[2] and float(found[1]) < 1e6):
        raise CtpadError(f"--memory takes a size such as 500M or 2G, not {given!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " "))


def room_for_a_run(memory: int, weight_bytes: int) -> int:
    return max(memory - _PROGRAM_BYTES - 3 * weight_bytes, memory // 2)


def run_bytes(root: Scope, sizes: ScopeSizes) -> float:
    """Add up the tensors that are alive at once. One whose size is not known counts as the largest before it."""
    last_reader = {name: index for index, node in enumerate(root.nodes) for name in reads(node)}
    alive = {name: _bytes(root, sizes, name) or 0 for name in root.inputs if not root.is_stored(name)}
    peak = largest = total = sum(alive.values())
    blocked: set[str] = set()
    for index, node in enumerate(root.nodes):
        keeps_blocks = is_kind(node, Kind.ELEMENTWISE, Kind.POOLING, Kind.RESIZE) and blocked.intersection(node.input)
        blocked.update(node.output if keeps_blocks or is_kind(node, Kind.CONVOLUTION) else ())
        for name in filter(None, node.output):
            own = _bytes(root, sizes, name, name in blocked)
            alive[name] = largest if own is None else own
            largest, total = max(largest, alive[name]), total + alive[name]
        columns = 0.0
        if is_transposed_convolution(node):  # It keeps every product until it has scattered them.
            taps = math.prod(size or 1 for size in (root.shape(node.input[1]) or ())[2:])
            columns = alive[node.output[0]] * taps / math.prod(attribute(node, "strides", ()))
        peak = max(peak, total + int(columns))
        for name in set(reads(node)) - root.outputs:
            total -= alive.pop(name, 0) if last_reader[name] == index else 0
    return _SLACK * peak


def _bytes(root: Scope, sizes: ScopeSizes, name: str, is_blocked: bool = False) -> int | None:
    shape = sizes.shape(name)
    if shape is None or any(size.terms for size in shape):
        return None
    dtype = helper.tensor_dtype_to_np_dtype(root.dtype(name) or TensorProto.FLOAT)
    lengths = [size.constant for size in shape]
    if is_blocked and len(lengths) == 4:
        lengths[1] += -lengths[1] % _CHANNEL_BLOCK
    return math.prod(lengths) * max(dtype.itemsize, 4)
