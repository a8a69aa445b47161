"""Building the kernel library, finding it, and taking it to another machine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from conftest import unavailable
from kernel_support import NATIVE
from lab.cases.kernel_calls import Problem, run_on_cpu
from lab.cases.onnx_layers import layer_model, random_array
from tf2onnx_ctpad import CtpadError, __version__, fix, kernel_library
from tf2onnx_ctpad.common.programs import execute
from tf2onnx_ctpad.kernel.build import SOURCES
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.kernel.toolchain import find_toolchain

X, W = random_array([1, 9, 3, 4]), random_array([9, 2, 3, 3], 1)
MODEL = fix(layer_model(X.shape, W, strides=[2, 2], pads=[0, 0, 1, 1]), strategy="kernel")
SERVE = """
import numpy, onnxruntime, os, sys, warnings, tf2onnx_ctpad
warnings.simplefilter("error", tf2onnx_ctpad.CtpadWarning)
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(os.environ["CTPAD_KERNEL_LIBRARY"])
plain = onnxruntime.InferenceSession("m.onnx", options, providers=["CPUExecutionProvider"])
for session in (tf2onnx_ctpad.session("m.onnx", "cpu"), plain):
    print(session.run(None, {"x": numpy.load("x.npy")})[0].tobytes().hex())
"""


def test_two_builds_at_once_compile_once_and_the_copy_serves_with_no_compiler(library, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    counting = f'[ "$2" ] && echo >> {tmp_path}/compiles'
    (tools / "g++").write_text(f'#!/bin/sh\n{counting}\nexec {find_toolchain().cxx} "$@" -O0\n')
    (tools / "g++").chmod(0o755)
    command = [sys.executable, "-m", "tf2onnx_ctpad", "build-kernel", "--cpu-only", "-o"]
    environment = {"PATH": str(tools), "CTPAD_CACHE": str(tmp_path / "a cache")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    builds = [subprocess.Popen([*command, tmp_path / name], env=environment, **pipes) for name in "ab"]
    (path, note), _ = (child.communicate() for child in builds)
    assert (tmp_path / "compiles").read_text() == "\n" and Path(path.strip()).parent == tmp_path / "a"
    assert "CPU kernel alone" in note and re.search(r"glibc 2\.\d+", note)

    shutil.rmtree(tmp_path / "a cache")
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    bare = {"PATH": "", "CTPAD_CACHE": str(tmp_path / "empty"), "CTPAD_KERNEL_LIBRARY": path.strip()}
    served = subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, env=bare, **pipes)
    expected = run_on_cpu(library, Problem(X, W, None, (2, 2), (1, 1), (0, 0), (6, 8)))
    assert served.stdout.split() == [expected.tobytes().hex()] * 2, served.stderr


def test_the_library_describes_itself_under_any_name(library, tmp_path, monkeypatch):
    copy = Path(shutil.copy(library, tmp_path / "mine_cuda.so"))
    monkeypatch.setenv("CTPAD_KERNEL_LIBRARY", str(copy))
    assert kernel_library() == copy
    assert (facts_of(copy).version, facts_of(copy).has_cuda) == (__version__, False)


@pytest.mark.parametrize("name", ["missing.so", onnx.onnx_cpp2py_export.__file__])
def test_a_wrong_file_is_refused(name, monkeypatch, refused):
    monkeypatch.setenv("CTPAD_KERNEL_LIBRARY", name)
    assert "CTPAD_KERNEL_LIBRARY must name" in refused("build-kernel")


def test_a_file_that_was_cut_off_is_refused_and_not_loaded(library, tmp_path, monkeypatch):
    (tmp_path / "short.so").write_bytes(library.read_bytes()[:20_000])
    monkeypatch.setenv("CTPAD_KERNEL_LIBRARY", str(tmp_path / "short.so"))
    with pytest.raises(CtpadError, match="cut off"):
        kernel_library()


@pytest.mark.native
def test_our_declarations_equal_onnxruntimes_header(tmp_path):
    if not os.environ.get("CTPAD_ORT_INCLUDE"):
        unavailable("CTPAD_ORT_INCLUDE does not name the folder of onnxruntime_c_api.h")
    command = [find_toolchain().cxx, "-std=c++17", "-fsyntax-only", "-w", f"-I{os.environ['CTPAD_ORT_INCLUDE']}"]
    execute([*command, f"-I{SOURCES}", NATIVE / "check_api.cc"])
    (tmp_path / "ort").mkdir()
    (tmp_path / "ort" / "api.h").write_text((SOURCES / "ort" / "api.h").read_text().replace("F(90,", "F(89,"))
    with pytest.raises(CtpadError, match="static assert"):
        execute([*command, f"-I{tmp_path}", NATIVE / "check_api.cc"])
