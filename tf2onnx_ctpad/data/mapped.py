"""Arrays that are too large for memory. Each is a memory map, whose pages are given back as it is gone through."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tf2onnx_ctpad.data.arrays import require_room
from tf2onnx_ctpad.data.blocks import Block, blocks
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array

MOST_IN_MEMORY = 1 << 25  # bytes
_BLOCK_ELEMENTS = 1 << 20


def allocate(shape: Sequence[int], dtype: DTypeLike, what: str, folder: Path | None) -> Array:
    """Return zeros. Given a `folder`, a large array lies there in a file that has no name."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if folder is None or size <= MOST_IN_MEMORY:
        require_room(shape, what)
        return np.zeros(shape, dtype)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            reserve(file.fileno(), size)
            return np.memmap(file, dtype, "r+", shape=tuple(shape))
    except OSError as error:
        raise CtpadError(f"{what} needs {size / 1e9:.1f} GB in {folder}: {error.strerror}") from error


def reserve(descriptor: int, size: int) -> None:
    """A full disk would end the process with a signal, if it were first met through a memory map."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def release(array: Any) -> None:
    """Give back the memory behind a mapped array. Its values stay."""
    mode = getattr(array, "mode", None)
    while isinstance(array, np.ndarray):
        mode, array = getattr(array, "mode", mode), array.base
    # A copy-on-write map has its changes only in memory.
    if isinstance(array, mmap.mmap) and mode in ("r", "r+", "w+") and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)


def parts_of(array: Any, whole_axis: int | None = None) -> Iterator[Array]:
    """Yield all values of any array that can be sliced, in the order in which they are cheapest to read."""
    order = list(range(len(array.shape)))
    if isinstance(array, np.ndarray):
        order.sort(key=lambda axis: -abs(array.strides[axis]))
    whole = None if whole_axis is None else order.index(whole_axis % len(order))
    for block in blocks([array.shape[axis] for axis in order], whole, _BLOCK_ELEMENTS):
        yield np.asarray(array[tuple(block[order.index(axis)] for axis in range(len(order)))])
        release(array)


def cubes(shape: Sequence[int], whole_axis: int | None = None) -> Iterator[Block]:
    """Yield blocks that cover an array, and are compact whatever its order in memory."""
    pending = [tuple(slice(0, size) for size in shape)]
    while pending:
        block = pending.pop()
        sizes = [part.stop - part.start for part in block]
        free = [axis for axis, size in enumerate(sizes) if size > 1 and axis != whole_axis]
        if math.prod(sizes) <= _BLOCK_ELEMENTS or not free:
            yield block
            continue
        axis = max(free, key=sizes.__getitem__)
        middle = block[axis].start + sizes[axis] // 2
        halves = slice(middle, block[axis].stop), slice(block[axis].start, middle)
        pending += [(*block[:axis], half, *block[axis + 1 :]) for half in halves]


def copy(source: Array, target: Array) -> None:
    for block in cubes(source.shape):
        target[block] = source[block]
        release(source)
        release(target)
