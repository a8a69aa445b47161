"""Layers on which ONNX's shape inference and onnxruntime disagree, and Slices that can be empty."""

import numpy as np
import onnx
import pytest
from onnx import helper

from lab.cases.onnx_layers import make_model, random_array
from support import STRATEGIES, assert_close, run
from tf2onnx_ctpad import fix

X = random_array([1, 2, 4, 4])
CONSTANTS = {"w": random_array([2, 2, 3, 3], 1), "starts": np.array([3]), "ends": np.array([-6]), "axes": np.array([2])}


def layer(source, result, **attributes):
    return helper.make_node("ConvTranspose", [source, "w"], [result], **{"strides": [2, 2]} | attributes)


def crop(source):
    return helper.make_node("Slice", [source, "starts", "ends", "axes"], ["y"])


CASES = {
    "two output shapes": [layer("x", "h", output_shape=[8, 8]), layer("h", "y", output_shape=[16, 15])],
    "output below the input": [layer("x", "h", output_shape=[3, 3], strides=[1, 1]), crop("h")],
    "empty slice": [layer("x", "h"), crop("h")],
    "SAME with output_padding": [
        layer("x", "h", auto_pad="SAME_UPPER", output_padding=[1, 1]),
        layer("h", "k"),
        crop("k"),
    ],
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", [X.shape, [1, 2, "h", "w"]], ids=["fixed", "any"])
@pytest.mark.parametrize("name", CASES)
def test_fix_with_fold(name, shape, strategy):
    model = make_model(CASES[name], {"x": shape}, {"y": 4}, CONSTANTS)
    expected = run(make_model(CASES[name], {"x": [1, 2, "h", "w"]}, {"y": 4}, CONSTANTS), X)  # which always loads
    fixed = fix(onnx.shape_inference.infer_shapes(model), strategy=strategy, fold=True)
    onnx.checker.check_model(fixed, full_check=True)
    assert_close(run(fixed, X), expected)
    assert fix(fixed, strategy=strategy, fold=True) == fixed
