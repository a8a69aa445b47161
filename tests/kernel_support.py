"""Cases for the kernel's native test programs, and building and running those."""

import hashlib
import json
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np

from conftest import unavailable
from lab.cases.kernel_calls import Problem
from lab.cases.onnx_layers import random_array
from support import assert_close
from tf2onnx_ctpad import CtpadError
from tf2onnx_ctpad.common.programs import execute
from tf2onnx_ctpad.kernel.build import SOURCES
from tf2onnx_ctpad.kernel.toolchain import find_toolchain

NATIVE = Path(__file__).parent / "kernel" / "native"
TILES = 7  # the six shapes of the CUDA kernel, then its own choice
SANITIZERS = {"address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"], "thread": ["-fsanitize=thread"]}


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


def with_special_values(seed):
    problem = draw(seed, 10, 60)
    limits, random = np.finfo(problem.x.dtype), np.random.default_rng(seed)
    pools = (
        [0.0, -0.0],
        [limits.smallest_subnormal, -limits.tiny, 0.3, -0.0],
        [np.nan, np.inf, -limits.max, *[0.5] * 60],
    )
    for array in (problem.x, problem.w, problem.bias):
        if array is not None:
            array[...] = random.choice(pools[seed % 3], array.shape)
    return problem


def with_many_channels(seed):
    x, w = random_array([seed + 1, 140, 3, 4], seed), random_array([140, 70 - seed, 5, 5], seed + 1)
    return Problem(x, w, random_array([70 - seed]), (2, 2), (1, 1), (1, 1), (6, 8))


def released_cases():
    return [*map(draw, range(150)), *map(with_special_values, range(30)), *map(with_many_channels, (0, 8))]


def digest(result):
    return hashlib.sha256(result.tobytes()).hexdigest()[:12]


def recorded_digests():
    """Of `released_cases`, from the library of release 0.1.0. Never regenerate them."""
    return json.loads((Path(__file__).parent / "data" / "kernel_bits_0.1.0.json").read_text())


def assert_released_bits(command):
    assert list(map(digest, results(command, released_cases()))) == recorded_digests()


def build(folder, files, flags=(), sources=SOURCES, compiler=None, runner=None):
    """The command that runs the program."""
    runner = runner or without_randomisation()
    try:
        compiler = compiler or find_toolchain(cpu_only=True).cxx
        (folder / "probe.cc").write_text("int main() {}\n")
        execute([compiler, *flags, folder / "probe.cc", "-o", folder / "probe"])
        execute([*runner, folder / "probe"])
    except CtpadError as error:
        unavailable(f"this needs a compiler that takes {flags}: {error}")
    options = ["-std=c++17", "-O1", "-ffp-contract=off", "-pthread", "-Wno-psabi", f"-I{sources}", *flags]
    execute([compiler, *options, *files, "-o", folder / "program"])
    return [*runner, folder / "program"]


def output_of(command, problems, tile=None):
    """Each problem gets `tile`, or else the next one."""
    parts = []
    for number, problem in enumerate(problems):
        header = np.int64([number % TILES if tile is None else tile, problem.bias is not None])
        parts += [
            array.tobytes()
            for array in (problem.struct(), header, problem.x, problem.w, problem.bias)
            if array is not None
        ]
    child = subprocess.run(command, input=b"".join(parts), capture_output=True)
    assert child.returncode == 0 and not child.stderr, child.stderr.decode()[:3000]
    return child.stdout


def results(command, problems, tile=None):
    content = output_of(command, problems, tile)
    offset = 0
    for problem in problems:
        count = math.prod(problem.out_shape)
        yield np.frombuffer(content, problem.x.dtype, count, offset).reshape(problem.out_shape)
        offset += count * problem.x.itemsize


def assert_right(command, problems):
    for problem, result in zip(problems, results(command, problems), strict=True):
        assert_close(result, problem.expected())


def assert_float16_is_rounded_once(command):
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, 1, -1)
    weights = np.float16([1, 1.001, 0.37, 1.5]).reshape(1, 4, 1)
    with np.errstate(all="ignore"):
        expected = (every_half.astype(np.float32) * weights.astype(np.float32)).astype(np.float16)
    (actual,) = results(command, [Problem(every_half, weights, None, (1,), (1,), (0,), (1 << 16,))], tile=3)
    np.testing.assert_array_equal(actual, expected)
