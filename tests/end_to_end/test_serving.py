"""The C++ programs of docs/serving.md compile, and give TensorFlow's value on the CPU."""

import os
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest

from conftest import unavailable
from lab.cases.onnx_layers import random_array
from manual import blocks, section, shell
from tf2onnx_ctpad import convert
from tf2onnx_ctpad.cli.demo_networks import seeded, unet

pytestmark = pytest.mark.native


def served(title, arguments, folder):
    if not os.environ.get("CTPAD_ORT_INCLUDE"):
        unavailable("CTPAD_ORT_INCLUDE does not name the folder of onnxruntime_cxx_api.h")
    (folder / "serve.cc").write_text(*blocks(section("serving.md", title), "cpp"))
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(library)
    shell('g++ -std=c++17 -Wall -Werror -isystem "$CTPAD_ORT_INCLUDE" serve.cc libonnxruntime.so.1 -o serve', folder)
    return shell(f"./serve {arguments}", folder, LD_LIBRARY_PATH=str(folder))


def test_the_cpp_program(tmp_path):
    model = unet((64, 64), depth=2)
    convert.from_keras(model, output_path=tmp_path / "unet.onnx")
    expected = float(model(np.full([1, 64, 64, 1], 0.5))[0, 0, 0, 0])
    assert float(served("C++", "cpu", tmp_path)) == pytest.approx(expected, abs=1e-5)


def test_the_streaming_loop(tmp_path):
    layers = [keras.layers.Conv1D(4, 9, 1, "same", activation="tanh"), keras.layers.Conv1DTranspose(1, 7, 2, "same")]
    model, x = seeded(keras.Sequential([keras.Input((None, 1)), *layers])), random_array([1, 101, 1])
    convert.from_keras(model, output_path=tmp_path / "stream.onnx", stream=4)
    x.tofile(tmp_path / "in.f32")
    served("A stream", "< in.f32 > out.f32", tmp_path)
    np.testing.assert_allclose(np.fromfile(tmp_path / "out.f32", np.float32), np.ravel(model(x)), atol=1e-5)
