"""The kernel library through onnxruntime."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

from lab.cases.kernel_calls import call, decoder_layer, run_on_cpu
from lab.cases.onnx_layers import draw, layer_model, make_model, random_array
from support import assert_close, open_session, ops, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, fix, session
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.runtime import sessions

X, W, B = random_array([1, 2, 3, 4]), random_array([2, 2, 3, 3], 1), random_array([2], 2)
MODEL = fix(layer_model(["n", 2, "h", "w"], W, B, strides=[2, 2], pads=[0, 0, 1, 1]), strategy="kernel")


@pytest.mark.parametrize("seed", range(100))
def test_every_spelling_through_the_library(seed, library):
    model, x = draw(seed)
    fixed = fix(model, strategy="kernel", verify=False)
    assert "PaddedConvTranspose" in ops(fixed)
    assert_close(run(fixed, x, library), run(model, x))


def test_session_runs_the_kernel_and_says_when_it_cannot(library, monkeypatch, tmp_path):
    def ops_that_ran():
        return [node.op for node in sessions.real_placement(OnnxModel(MODEL), sessions.SessionSettings(), {"x": X})]

    assert ops_that_ran() == ["PaddedConvTranspose"]
    expected = session(MODEL, "cpu").run(None, {"x": X})[0]
    monkeypatch.setenv("CXX", str(tmp_path / "no compiler"))
    assert ops_that_ran() == ["PaddedConvTranspose"]  # finding it takes no compiler
    monkeypatch.setenv("CTPAD_CACHE", str(tmp_path))
    with pytest.warns(CtpadWarning, match="run as `crop`.*no C.. compiler"):
        assert ops_that_ran() == ["ConvTranspose", "Slice"]
        assert_close(session(MODEL, "cpu").run(None, {"x": X})[0], expected)


def test_bits_do_not_depend_on_threads_batch_or_the_path(library):
    problem = decoder_layer("2D 64>32, 64x64, k3", batch=3)
    model = fix(
        layer_model(["n", 64, 64, 64], problem.w, problem.bias, strides=[2, 2], pads=[0, 0, 1, 1]), strategy="kernel"
    )
    expected = run_on_cpu(library, replace(problem, x=problem.x[1:2]), portable=True)
    for threads in (1, 2, 5):
        opened = open_session(model, library, threads)
        for batch, index in ((problem.x, 1), (problem.x[1:2], 0)):
            assert np.array_equal(opened.run(None, {"x": batch})[0][index], expected[0])
    assert opened.run(None, {"x": problem.x[:0]})[0].shape == (0, 32, 128, 128)


def bare_op(**attributes):
    node = helper.make_node("PaddedConvTranspose", ["x", "w", "b"], ["y"], domain="ctpad", **attributes)
    model = make_model([node], dict.fromkeys("xwb"), {"y": 4}, {})
    model.opset_import.add(domain="ctpad", version=1)
    return model


def test_weights_that_change_between_runs_are_not_cached(library):
    opened = open_session(bare_op(), library)
    for weights in (W, -W):
        assert_close(opened.run(None, {"x": X, "w": weights, "b": B})[0], run(layer_model(X.shape, weights, B), X))


@pytest.mark.parametrize(
    "attributes, feed, message",
    [
        ({"strides": [0, 1]}, {}, "strides must be between 1"),
        ({"strides": 2}, {}, "strides must be a list"),
        ({"strides": [2.0, 2.0]}, {}, "strides must be a list"),
        ({"dilations": [1]}, {}, "dilations needs 2 values"),
        ({"pads": [-1, 0, 0, 0]}, {}, "pads must be between 0"),
        ({"pads": [9, 0, 9, 0]}, {}, "leave no output"),
        ({"group": 0}, {}, "group must be"),
        ({"group": 3}, {"b": np.zeros(6, np.float32)}, "group must divide"),
        ({"auto_pad": "SAME_UPPER"}, {}, "give pads"),
        ({"kernel_shape": [2, 2]}, {}, "kernel_shape must match"),
        ({"strides": [1 << 15, 1 << 15]}, {}, r"2\^31 elements"),
        ({"strides": [1 << 29, 1]}, {}, "too large"),
        ({}, {"x": X[0, 0]}, "rank 3, 4 or 5"),
        ({}, {"x": X[:, :1]}, "input's channels"),
        ({}, {"x": X[:, :, :0]}, "size of at least 1"),
        ({}, {"w": W[0]}, "input's rank"),
        ({}, {"b": B[:1]}, "one value for each"),
    ],
)
def test_bad_nodes_give_a_status(attributes, feed, message, library):
    with pytest.raises(Exception, match=f"PaddedConvTranspose: .*{message}"):
        open_session(bare_op(**attributes), library).run(None, {"x": X, "w": W, "b": B} | feed)


def test_c_entry_point_refuses_null_pointers(library):
    with pytest.raises(RuntimeError, match="must not be null"):
        call(library, "ctpad_cpu_run", decoder_layer("2D 256>256, 8x8, k5").struct(), [None] * 4, 0)


def test_a_model_from_a_later_format_is_refused():
    later = onnx.load_from_string(MODEL.SerializeToString())
    later.opset_import[-1].version = 2
    for use in (fix, session):
        with pytest.raises(CtpadError, match="needs ctpad:2"):
            use(later)


@pytest.mark.parametrize("version", [2, "2", [2]])
def test_the_library_refuses_a_node_of_a_later_version(version, library):
    with pytest.raises(Exception, match="later version than this library knows"):
        open_session(bare_op(op_version=version), library)
    with pytest.raises(CtpadError, match="this release reads ctpad:1"):
        fix(bare_op(op_version=version))
