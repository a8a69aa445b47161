"""The CUDA kernel's own source, emulated on the CPU, against the oracle and the CPU kernel. No GPU is involved."""

import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from conftest import unavailable
from lab.cases.kernel_calls import Problem
from lab.cases.onnx_layers import random_array
from support import assert_close
from tf2onnx_ctpad import CtpadError
from tf2onnx_ctpad.kernel.build import SOURCES
from tf2onnx_ctpad.kernel.toolchain import execute, find_toolchain

TILES = 5  # the four shapes, then the kernel's own choice
SANITIZERS = {"address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"], "thread": ["-fsanitize=thread"]}


def build(folder, flags, sources=SOURCES):
    try:
        compiler = find_toolchain(cpu_only=True).cxx
        (folder / "probe.cc").write_text("_Float16 half;\nint main() {}\n")
        execute([compiler, *flags, folder / "probe.cc", "-o", folder / "probe"])
        execute([*without_randomisation(), folder / "probe"])
    except CtpadError as error:
        unavailable(f"the emulator needs a compiler with _Float16 and {flags}: {error}")
    files = [Path(__file__).parent / "emulator" / "emulate.cc", sources / "cpu/kernel.cc"]
    execute(
        [
            compiler,
            "-std=c++17",
            "-O1",
            "-ffp-contract=off",
            "-pthread",
            f"-I{sources}",
            *flags,
            *files,
            "-o",
            folder / "emulate",
        ]
    )
    return folder / "emulate"


def without_randomisation():
    """Older sanitizer runtimes cannot start under the address randomisation of newer kernels."""
    command = ["setarch", "-R"]
    return (
        command
        if shutil.which("setarch") and not subprocess.run([*command, "true"], capture_output=True).returncode
        else []
    )


def draw(seed, most_channels=70, most_positions=600):
    random = np.random.default_rng(seed)
    rank, groups, dtype = random.integers(1, 4), random.choice([1, 1, 2, 3]), random.choice(["float32", "float16"])
    sizes, kernel, strides, dilations, begins = (
        tuple(random.integers(low, high + 1, rank).tolist())
        for low, high in (
            (1, int(most_positions ** (1 / rank))),
            (1, 5 - rank // 3 * 2),
            (1, 4 - rank // 2),
            (1, 3),
            (0, 4),
        )
    )
    axes = zip(sizes, kernel, strides, dilations, begins, strict=True)
    out = tuple(max((n - 1) * s + (k - 1) * d + 1 - b + int(random.integers(-3, 4)), 1) for n, k, s, d, b in axes)
    channels, filters = (
        random.integers(1, 20),
        random.choice([random.integers(1, 8), random.integers(1, most_channels)]),
    )
    x = random_array([random.choice([0, 1, 1, 1, 1, 2, 2, 3]), groups * channels, *sizes], seed, dtype)
    bias = random_array([groups * filters], seed + 2, dtype) if random.integers(2) else None
    return Problem(
        x,
        random_array([groups * channels, filters, *kernel], seed + 1, dtype),
        bias,
        strides,
        dilations,
        begins,
        out,
        int(groups),
    )


def emulate(program, cases):
    """For each problem and tile: the emulated result, which must have the bits of both CPU paths."""
    request = b"".join(
        array.tobytes()
        for problem, tile in cases
        for array in (problem.struct(), np.int64([tile, problem.bias is not None]), problem.x, problem.w, problem.bias)
        if array is not None
    )
    child = subprocess.run([*without_randomisation(), program], input=request, capture_output=True)
    assert child.returncode == 0 and not child.stderr, child.stderr.decode()[:3000]
    results, offset = [], 0
    for problem, _ in cases:
        size = math.prod(problem.out_shape) * problem.x.itemsize
        cuda, vectorised, portable = (child.stdout[offset + i * size : offset + (i + 1) * size] for i in range(3))
        same_bits = cuda == vectorised == portable
        assert same_bits, problem.struct()
        results.append(np.frombuffer(cuda, problem.x.dtype).reshape(problem.out_shape))
        offset += 3 * size
    return results


def assert_sweep(program, cases):
    for (problem, _), result in zip(cases, emulate(program, cases), strict=True):
        assert_close(result, problem.expected())


def test_sweep_with_ragged_tiles_and_special_values(tmp_path):
    program = build(tmp_path, [])
    assert_sweep(program, [(draw(seed), seed % TILES) for seed in range(150)])
    assert_sweep(program, [(draw(7), tile) for tile in range(TILES)])

    special = [draw(seed, 10, 60) for seed in range(30)]
    for seed, problem in enumerate(special):
        limits, random = np.finfo(problem.x.dtype), np.random.default_rng(seed)
        pools = (
            [0.0, -0.0],
            [limits.smallest_subnormal, -limits.tiny, 0.3, -0.0],
            [np.nan, np.inf, -limits.max, *[0.5] * 60],
        )
        for array in (problem.x, problem.w, problem.bias):
            if array is not None:
                array[...] = random.choice(pools[seed % 3], array.shape)
    assert any(np.isnan(result).any() for result in emulate(program, [(p, i % TILES) for i, p in enumerate(special)]))

    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, 1, -1)
    rounding = Problem(
        every_half, np.float16([1, 1.001, 0.37, 1.5]).reshape(1, 4, 1), None, (1,), (1,), (0,), (1 << 16,)
    )
    with np.errstate(all="ignore"):
        expected = (every_half.astype(np.float32) * rounding.w.astype(np.float32)).astype(np.float16)
    np.testing.assert_array_equal(emulate(program, [(rounding, 2)])[0], expected)


@pytest.mark.parametrize(
    "sanitizer, original, planted",
    [("address", " && inside(ix, ax.in)", ""), ("thread", "const int side = slab & 1;", "const int side = 0;")],
    ids=["address", "thread"],
)
def test_clean_under_a_sanitizer_that_catches_a_planted_bug(sanitizer, original, planted, tmp_path):
    flags, cases = (
        ["-DSHIM_THREADS", *SANITIZERS[sanitizer]],
        [(draw(seed, 40, 80), seed % TILES) for seed in range(25)],
    )
    assert_sweep(build(tmp_path, flags), cases)

    kernel = shutil.copytree(SOURCES, tmp_path / "planted") / "cuda/kernel.cuh"
    assert original in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(original, planted))
    with pytest.raises(AssertionError, match="Sanitizer"):
        emulate(build(tmp_path, [*flags, "-O0"], kernel.parents[1]), cases[:6])
