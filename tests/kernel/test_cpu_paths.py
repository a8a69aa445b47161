"""Every path and tiling of the CPU kernel gives the bits of release 0.1.0."""

import platform
import re

import pytest

import kernel_support as native
from kernel_support import NATIVE, SANITIZERS, build, draw
from lab.cases.kernel_calls import run_on_cpu
from tf2onnx_ctpad.common.programs import execute
from tf2onnx_ctpad.kernel.build import SOURCES, compile_library
from tf2onnx_ctpad.kernel.toolchain import Toolchain

FILES = [NATIVE / "cpu_paths.cc", SOURCES / "cpu" / "kernel.cc", SOURCES / "cpu" / "paths.cc"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this is about x86-64")


def test_the_library_as_it_is_built(library):
    recorded = native.recorded_digests()
    for portable in (False, True):
        assert [native.digest(run_on_cpu(library, case, portable)) for case in native.released_cases()] == recorded


@on_x86
@pytest.mark.native
def test_every_path_with_avx512_emulated_under_a_sanitizer(tmp_path):
    command = build(tmp_path, FILES, ["-include", NATIVE / "avx512.h", *SANITIZERS["address"]])
    assert execute([*command, "names"]).split()[0] == "AVX-512"
    native.assert_right(command, list(map(draw, range(150, 200))))
    native.assert_released_bits(command)
    native.assert_float16_is_rounded_once(command)


def loops_of(listing, multiply_add):
    """The instructions of each innermost loop that has that multiply-add."""
    lines = re.findall(r"^ *([0-9a-f]+):\t(.*)$", listing, re.MULTILINE)
    places = {address: index for index, (address, _) in enumerate(lines)}
    for index, (_, text) in enumerate(lines):
        jump = re.match(r"(?:j\w+|b\.\w+)\s+([0-9a-f]+) ", text)
        body = [text for _, text in lines[places.get(jump[1], index) : index]] if jump else []
        if any(re.search(multiply_add, line) for line in body) and not any(
            re.match(r"j|b\b|ret", line) for line in body
        ):
            yield body


@on_x86
@pytest.mark.parametrize("register, widest", [("ymm", 12), ("zmm", 24)])
def test_the_inner_loops_keep_their_sums_in_registers(register, widest, library):
    multiply_add = rf"vfmadd\w+ps .*%{register}"
    loops = list(loops_of(execute(["objdump", "-d", "--no-show-raw-insn", library]), multiply_add))
    assert max(sum(bool(re.search(multiply_add, line)) for line in loop) for loop in loops) == widest
    assert not [line for loop in loops for line in loop if re.search(rf"%{register}\d+,.*\(", line)]


@pytest.mark.native
def test_aarch64_under_qemu(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    command = build(tmp_path, FILES, ["-O3", "-static"], compiler=compiler, runner=["qemu-aarch64"])
    assert execute([*command, "names"]).split() == ["NEON", "portable"]
    native.assert_released_bits(command)
    compile_library(Toolchain(compiler, None), tmp_path / "library.so")
    listing = execute(["aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", tmp_path / "library.so"])
    assert max(sum("fmla" in line for line in loop) for loop in loops_of(listing, r"fmla\s+v\d+\.4s")) == 24
