"""Calling the kernel library's C entry points through ctypes. It imports only NumPy."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lab.cases.layer_space import Array, Ints, scatter


@dataclass(frozen=True)
class Problem:
    x: Array
    w: Array
    bias: Array | None
    strides: Ints
    dilations: Ints
    begins: Ints
    out: Ints
    groups: int = 1

    @property
    def out_shape(self) -> Ints:
        return len(self.x), self.w.shape[1] * self.groups, *self.out

    def expected(self) -> Array:
        return scatter(self.x, self.w, self.bias, self.strides, self.dilations, self.begins, self.out, self.groups)

    def struct(self) -> Array:
        """A CtpadProblem, which is all 64-bit integers."""
        fields = [int(self.x.dtype == np.float16), *self.x.shape[:2], self.out_shape[1], self.groups]
        for values in (self.x.shape[2:], self.w.shape[2:], self.strides, self.dilations, self.begins, self.out):
            fields += [0 if len(fields) == 17 else 1] * (3 - len(values)) + list(values)  # pad_begin starts at 17
        return np.array(fields, np.int64)


def bound_call(library: Path, entry: str, struct: Array, pointers: list[int | None], last: int) -> Callable[[], None]:
    """Open the library now, so that a timed call is only the launch.

    `last` is `portable` for the CPU, and the stream for CUDA.
    """
    function = getattr(ctypes.CDLL(str(library)), entry)
    function.restype = ctypes.c_char_p
    function.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int if entry == "ctpad_cpu_run" else ctypes.c_void_p]
    problem = struct.ctypes.data_as(ctypes.c_void_p)  # It keeps the array alive.

    def launch() -> None:
        if error := function(problem, *pointers, last):
            raise RuntimeError(error.decode())

    return launch


def call(library: Path, entry: str, struct: Array, pointers: list[int | None], last: int) -> None:
    bound_call(library, entry, struct, pointers, last)()


def packed_on_cuda(library: Path, struct: Array, weights: int, stream: int) -> int:
    """The device address of the packed weights, which the process keeps."""
    function = ctypes.CDLL(str(library)).ctpad_cuda_pack
    function.restype = ctypes.c_char_p
    function.argtypes = [ctypes.c_void_p] * 4
    packed = ctypes.c_void_p()
    if error := function(struct.ctypes.data, weights, ctypes.byref(packed), stream):
        raise RuntimeError(error.decode())
    return packed.value or 0


def run_on_cpu(library: Path, problem: Problem, portable: bool = False) -> Array:
    y = np.full(problem.out_shape, 77, problem.x.dtype)
    arrays = [None if array is None else np.ascontiguousarray(array) for array in (problem.x, problem.w, problem.bias)]
    call(
        library,
        "ctpad_cpu_run",
        problem.struct(),
        [None if a is None else a.ctypes.data for a in (*arrays, y)],
        portable,
    )
    return y


# Typical decoder layers with SAME padding: input channels, output channels, input size, kernel and stride.
# A name can end in a batch other than 1.
DECODER_LAYERS: dict[str, tuple[int, int, Ints, int, int]] = {
    "2D 256>128, 16x16, k3": (256, 128, (16, 16), 3, 2),
    "2D 128>64, 32x32, k3": (128, 64, (32, 32), 3, 2),
    "2D 64>32, 64x64, k3": (64, 32, (64, 64), 3, 2),
    "2D 32>16, 128x128, k3": (32, 16, (128, 128), 3, 2),
    "2D 16>16, 128x128, k3": (16, 16, (128, 128), 3, 2),
    "2D 256>256, 8x8, k5": (256, 256, (8, 8), 5, 2),
    "2D 128>64, 32x32, k5": (128, 64, (32, 32), 5, 2),
    "2D 32>16, 64x64, k5": (32, 16, (64, 64), 5, 2),
    "2D 512>256, 4x4, k5": (512, 256, (4, 4), 5, 2),
    "2D 64>3, 32x32, k5, batch 4": (64, 3, (32, 32), 5, 2),
    "3D 64>32, 16x16x16, k3": (64, 32, (16, 16, 16), 3, 2),
    "1D 128>64, 1024, k25": (128, 64, (1024,), 25, 4),
}


def decoder_layer(name: str, batch: int | None = None) -> Problem:
    batch = batch or int(name.partition("batch ")[2] or 1)
    channels, filters, sizes, kernel, stride = DECODER_LAYERS[name]
    rank, random = len(sizes), np.random.default_rng(0)
    shapes = (batch, channels, *sizes), (channels, filters, *[kernel] * rank), (filters,)
    x, w, bias = (random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes)
    return Problem(
        x, w, bias, (stride,) * rank, (1,) * rank, ((kernel - stride) // 2,) * rank, tuple(n * stride for n in sizes)
    )
