"""The pipeline: how it is extended, and how much work it does."""

import numpy as np
import onnx
import pytest
from onnx import helper

from lab.cases.onnx_layers import layer_model, make_model, random_array
from support import assert_close, ops, run
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.conv_transpose import kernel_op
from tf2onnx_ctpad.conv_transpose.strategies import explicit
from tf2onnx_ctpad.conv_transpose.strategies.interface import Strategy
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.ir import editor, inference
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import edited
from tf2onnx_ctpad.passes import stages
from tf2onnx_ctpad.pipeline import Request, rewrite
from tf2onnx_ctpad.shapes.traits import SINGLE_OP_DOMAINS

X, W = random_array([1, 2, 3, 4]), random_array([2, 2, 3, 3], 1)
MODEL = layer_model(X.shape, W, strides=[2, 2], pads=[0, 0, 1, 1])


@pytest.mark.parametrize("pads", [[0, 0, 1, 1], [1, 1, 1, 1]])
def test_a_new_strategy_takes_one_registration(pads, monkeypatch, cli, tmp_path):
    def emit(layer, windows, build):
        emitted = explicit.emit(layer, windows, build)
        build.op("Identity", build.nodes[-1].output[0])
        return emitted

    def has_form(layer, tail):
        return [node.op_type for node in layer.scope.consumers(layer.node.output[0])] == ["Identity"]

    monkeypatch.setitem(STRATEGIES, "toy", lambda: Strategy("an Identity behind it", emit, has_form))
    model, path = layer_model(X.shape, W, strides=[2, 2], pads=pads), tmp_path / "m.onnx"
    onnx.save(model, path)
    assert "toy: an Identity behind it" in cli("fix", path, "-o", path, "--strategy", "toy").out
    assert "no rewrite needed: it has an Identity" in cli("fix", path, "-o", path, "--strategy", "toy", "-v").out
    assert ops(onnx.load(path)) == ["ConvTranspose", "Identity"]
    assert_close(run(path, X), run(model, X))
    assert "toy" in cli("bench", path, "--runs", 1).out


def test_a_new_pass_takes_one_registration_and_needs_no_layer(monkeypatch):
    def negate_to_abs(root, job):
        for scope, node in root.walk():
            if node.op_type == "Neg":
                replacement = edited(node)
                replacement.op_type = "Abs"
                scope.replace(node, [replacement])

    monkeypatch.setattr(stages, "OPTIMISE", [*stages.OPTIMISE, stages.Pass(negate_to_abs)])
    model = make_model([helper.make_node("Neg", ["x"], ["y"])], {"x": [2]}, {"y": 1}, {})
    assert (ops(fix(model)), ops(fix(model, fold=True, verify=False))) == (["Neg"], ["Abs"])


def test_a_conversion_without_a_layer_is_tidied_too():
    graph = [
        helper.make_node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        helper.make_node("Transpose", ["a"], ["b"], perm=[0, 2, 3, 1]),
        helper.make_node("Conv", ["b", "w"], ["c"]),
        helper.make_node("Mul", ["c", "two"], ["y"]),
    ]
    model = make_model(graph, {"x": X.shape}, {"y": 4}, {"w": W, "two": np.float32(2)})
    expected = run(model, X)
    assert rewrite(OnnxModel(model), Request()).layers == []
    assert ops(model) == ["Conv"]
    assert_close(run(model, X), expected)


@pytest.mark.parametrize(
    "model, indexed, inferred",
    [
        (MODEL, 2, 1),
        (layer_model([1, 2, "h", "w"], W, strides=[2, 2], output_shape=[6, 8]), 2, 2),  # its window is respelled first
        (fix(MODEL), 1, 1),
        (make_model([helper.make_node("Neg", ["x"], ["y"])], {"x": [2]}, {"y": 1}, {}), 1, 0),
    ],
)
def test_only_an_edit_costs_a_new_index(model, indexed, inferred, monkeypatch):
    calls = []
    for owner, name in ((editor, "ModelIndex"), (inference, "infer")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, name=name: calls.append(name) or real(*args))
    fix(model, verify=False)
    assert (calls.count("ModelIndex"), calls.count("infer")) == (indexed, inferred)


def test_our_ops_version_can_move_alone(monkeypatch):
    from tf2onnx_ctpad import register

    monkeypatch.setitem(SINGLE_OP_DOMAINS, "ctpad", 2)
    monkeypatch.setattr(kernel_op, "OP_VERSION", 2)
    assert {item.domain: item.version for item in fix(MODEL, strategy="kernel", verify=False).opset_import}[
        "ctpad"
    ] == 2
    assert register().version == 1


@pytest.mark.parametrize(
    "options, row",
    [
        ({"output_padding": [2, 2]}, "[0, 0, 0, 0], output longer by [0, 0, 2, 2]"),
        ({"output_padding": [2, 2]}, "no rewrite needed: it has symmetric pads, output_padding"),
        ({"pads": [1, 1, 0, 0]}, "crop: symmetric pads, output_padding"),
        ({"pads": [-1, 0, 0, 0]}, "crop: symmetric pads, one Pad"),
    ],
)
def test_outcomes_are_told_in_a_users_terms(options, row, cli, tmp_path):
    onnx.save(layer_model(X.shape, W, strides=[3, 3], **options), tmp_path / "m.onnx")
    assert row in cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "-v").out
