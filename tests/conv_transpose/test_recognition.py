"""Layers are known by their structure, and keep one name."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from lab.cases.onnx_layers import draw, layer_model, make_model, random_array
from support import STRATEGIES, assert_close, attributes, ops, run, sampled
from tf2onnx_ctpad import audit, fix

X, W = random_array([1, 2, 3, 4]), random_array([2, 2, 3, 3], 1)
V1 = Path(__file__).parents[1] / "data" / "v1"


def renamed(model, blank=False):
    """As another tool would leave it: no name inside the graph says where a node came from."""
    result = onnx.load_from_string(model.SerializeToString())
    graph = result.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    for value in (*graph.initializer, *graph.value_info):
        value.name = names.setdefault(value.name, f"t{len(names)}")
    for index, node in enumerate(graph.node):
        node.name = "" if blank else f"n{index}"
        for field in (node.input, node.output):
            field[:] = [names.setdefault(name, f"t{len(names)}") for name in field]
    return result


def form(model):
    return [(node.op_type, attributes(node) if "Conv" in node.op_type else None) for node in model.graph.node]


@pytest.mark.parametrize("seed", sampled(range(60), 20))
def test_a_renamed_model_changes_strategy_as_the_original_does(seed):
    model, x = draw(seed)
    cropped = fix(model)
    disguised = renamed(cropped, blank=seed % 2)
    assert fix(disguised) == disguised
    for strategy in STRATEGIES:
        changed = fix(disguised, strategy=strategy)
        assert form(changed) == form(fix(cropped, strategy=strategy))
        assert_close(run(changed, x), run(model, x))


@pytest.mark.parametrize("disguise", [lambda model: model, renamed], ids=["as stored", "renamed"])
def test_crops_of_release_0_1_0_are_recognised(disguise, cli, tmp_path):
    cropped, extended, cut = (disguise(onnx.load(V1 / f"{name}.onnx")) for name in ("crop", "extended", "run_time"))
    assert all(fix(model) == model for model in (cropped, extended, cut))
    for strategy, op in (("grow", "ConvTranspose"), ("explicit", "ConvTranspose"), ("kernel", "PaddedConvTranspose")):
        assert ops(fix(cropped, strategy=strategy)) == [op]
        assert_close(run(fix(cropped, strategy=strategy), X), run(cropped, X))
    assert_close(run(fix(extended, strategy="kernel"), X), run(extended, X))
    onnx.save(cut, tmp_path / "m.onnx")
    assert "cut to size at run time" in cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "m.onnx", "-v").out


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("pads, start", [([0, 0, 1, 1], 0), ([0, 0, 1, 1], 1), ([0, 0, 0, 0], 1), ([1, 1, 1, 1], 2)])
def test_the_models_own_slice_stays(strategy, pads, start):
    own = helper.make_node("Slice", ["h", "starts", "ends", "axes"], ["y"], "layer/ctpad_crop_lookalike")
    graph = [helper.make_node("ConvTranspose", ["x", "w"], ["h"], "layer", strides=[2, 2], pads=pads), own]
    bounds = {"starts": np.array([start]), "ends": np.array([-1]), "axes": np.array([3])}
    model = make_model(graph, {"x": X.shape}, {"y": 4}, {"w": W, **bounds})
    fixed = fix(model, strategy=strategy)
    assert fixed.graph.node[-1] == own and fix(fixed, strategy=strategy) == fixed
    assert_close(run(fixed, X), run(model, X))


@pytest.mark.parametrize("strategy", ["crop", "grow", "kernel", "explicit"])
@pytest.mark.parametrize("spelling", [{"pads": [0, 0, 1, 1]}, {"output_shape": [6, 8]}], ids=str)
def test_an_unnamed_layer_has_one_name_throughout(strategy, spelling, cli, tmp_path):
    graph = [
        helper.make_node("ConvTranspose", ["x", "w"], ["up"], strides=[2, 2], **spelling),
        helper.make_node("Mul", ["up", "two"], ["y"]),
    ]
    model = make_model(graph, {"x": [1, 2, "h", "w"]}, {"y": 4}, {"w": W, "two": np.float32(2)})
    onnx.save(model, tmp_path / "m.onnx")
    report = cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--fold", "--strategy", strategy).out
    assert re.search(r"(?m)^up .*1 following node folded in", report)
    assert [audit(item).layers[0].name for item in (model, tmp_path / "out.onnx")] == ["up", "up"]


@pytest.mark.parametrize("edge", [0, -1])
def test_pruned_weights_are_not_taken_for_grown_ones(edge):
    weights = W.copy()
    weights[:, :, edge] = 0
    cropped = fix(layer_model(X.shape, weights, strides=[2, 2], pads=[0, 0, 1, 1]))
    assert ops(fix(cropped, strategy="grow")) == ["ConvTranspose"]


def test_a_pad_behind_a_layer_keeps_no_strategy_from_it():
    graph = [helper.make_node("ConvTranspose", ["x", "w"], ["h"]), helper.make_node("Pad", ["h", "pads"], ["y"])]
    model = make_model(graph, {"x": X.shape}, {"y": 4}, {"w": W, "pads": np.array([0, 0, 1, 1] * 2)})
    assert ops(fix(model, strategy="kernel")) == ["PaddedConvTranspose", "Pad"]


def test_an_unnamed_layer_does_not_take_another_nodes_name():
    model = layer_model(X.shape, W, strides=[2, 2], pads=[0, 0, 1, 1])
    model.graph.node[0].name = ""
    model.graph.node.append(helper.make_node("Neg", ["x"], ["other"], "y"))
    assert audit(model).layers[0].name == audit(fix(model)).layers[0].name != "y"
    assert_close(run(fix(model), X), run(model, X))
