"""The C++ program of docs/serving.md compiles, and gives TensorFlow's value on the CPU."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from conftest import unavailable
from manual import blocks, section, shell
from tf2onnx_ctpad import convert
from tf2onnx_ctpad.cli.demo_networks import unet

pytestmark = pytest.mark.native


def test_the_cpp_program(tmp_path):
    if not os.environ.get("CTPAD_ORT_INCLUDE"):
        unavailable("CTPAD_ORT_INCLUDE does not name the folder of onnxruntime_cxx_api.h")
    model = unet((64, 64), depth=2)
    convert.from_keras(model, output_path=tmp_path / "unet.onnx")
    (tmp_path / "serve.cc").write_text(*blocks(section("serving.md", "C++"), "cpp"))
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    shell('g++ -std=c++17 -Wall -Werror -isystem "$CTPAD_ORT_INCLUDE" serve.cc libonnxruntime.so.1 -o serve', tmp_path)
    printed = shell("./serve cpu", tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert float(printed) == pytest.approx(float(model(np.full([1, 64, 64, 1], 0.5))[0, 0, 0, 0]), abs=1e-5)
