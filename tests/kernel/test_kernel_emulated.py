"""The CUDA kernel's own source, emulated on the CPU. No GPU is involved, and the costs are counts, not times."""

import shutil

import numpy as np
import pytest

import kernel_support as native
from kernel_support import NATIVE, SANITIZERS, TILES, build, draw
from lab.cases.kernel_calls import Problem
from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad.kernel.build import SOURCES

FILES = [NATIVE / "emulate.cc"]


def costs(command, tile, channels=64):
    """For inputs, weights, outputs and shared memory: the cost of the requests, over the least that it could be."""
    x, w = random_array([1, 8, 8, 64]), random_array([8, channels, 3, 3])
    problem = Problem(x, w, None, (2, 2), (1, 1), (0, 0), (16, 128))
    lines = native.output_of([*command, "count"], [problem], tile).decode().splitlines()
    return [cost / least for _, cost, least in (map(int, line.split()) for line in lines)]


@pytest.mark.sweep
def test_values_bits_and_memory_requests(tmp_path):
    command = build(tmp_path, FILES)
    native.assert_right(command, [*map(draw, range(150, 200)), *[draw(7)] * TILES])
    native.assert_released_bits(command)
    native.assert_float16_is_rounded_once(command)
    for tile, channels in enumerate([64, 32, 16, 3, 32, 16]):
        inputs, weights, outputs, shared = costs(command, tile, channels)
        assert (weights, outputs, shared) == (1, 1, 1) and inputs <= 2, (
            tile
        )  # a row that is shifted by one straddles sectors


def planted(folder, original, replacement):
    sources = shutil.copytree(SOURCES, folder / "planted")
    kernel = sources / "cuda" / "kernel.cuh"
    assert original in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(original, replacement))
    return sources


@pytest.mark.native
def test_the_counts_show_planted_waste(tmp_path):
    sources = planted(tmp_path, "slab.inputs[k * Shape::lanes + lane]", "slab.inputs[lane * kDepth + k]")
    kernel = sources / "cuda" / "kernel.cuh"
    kernel.write_text(kernel.read_text().replace("is_whole = count == 2", "is_whole = count == 3"))
    assert np.greater(costs(build(tmp_path, FILES, ["-O0"], sources), 0)[2:], 1.9).all()


@pytest.mark.native
@pytest.mark.parametrize(
    "sanitizer, original, replacement",
    [("address", " & inside(ix, ax.in)", ""), ("thread", "buffer ^= 1", "buffer = 0")],
    ids=["address", "thread"],
)
def test_clean_under_a_sanitizer_that_catches_a_planted_bug(sanitizer, original, replacement, tmp_path):
    flags = ["-DSHIM_THREADS", "-O0", *SANITIZERS[sanitizer]]
    cases = [draw(seed, 40, 80) for seed in range(21)]
    native.assert_right(build(tmp_path, FILES, flags), cases)
    with pytest.raises(AssertionError, match="Sanitizer"):
        native.output_of(build(tmp_path, FILES, flags, planted(tmp_path, original, replacement)), cases)
