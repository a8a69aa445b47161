"""The matcher and the driver, tried on the manual's own rule."""

import logging

import numpy as np
import onnx
import pytest

import manual
from lab.benchmarks.scale import bidirectional_chain
from lab.cases.onnx_layers import random_array
from support import ops, parsed_model, run
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.ir import editor
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.ir.patterns import P, match
from tf2onnx_ctpad.ir.rules import apply_rules, require, rule
from tf2onnx_ctpad.ir.values import Value
from tf2onnx_ctpad.passes import stages
from tf2onnx_ctpad.passes.job import Job

X = random_array([1, 2, 3, 4]) * 9
BOUNDED = "m = Min(x, c) y = Relu(m)"


@pytest.fixture
def documented():
    names = {}
    exec(manual.blocks(manual.section("architecture.md", "Adding a rule"), "python")[0], names)
    return names["fuse_bounded_relu"]


def applied(model, *rules):
    opened = ModelEditor(model)
    apply_rules(opened.root, rules)
    opened.commit()
    return ops(model)


@pytest.mark.parametrize("body", [BOUNDED, "m = Min(c, x) y = Relu(m)"])
def test_the_manuals_rule_takes_one_line_in_one_list(documented, body, monkeypatch, caplog):
    monkeypatch.setattr(stages, "OPTIMISE", [*stages.OPTIMISE, stages.Pass(stages.rules(documented))])
    with caplog.at_level(logging.DEBUG):
        fixed = fix(parsed_model(body, c=np.float32(6)), fold=True)
    assert ops(fixed) == ["Clip"]
    np.testing.assert_array_equal(run(fixed, X), X.clip(0, 6))
    assert "fuse_bounded_relu rewrites 'y'" in caplog.messages


def as_output(model):
    model.graph.output.append(onnx.helper.make_tensor_value_info("m", 1, None))
    return model


def as_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("c", 1, []))
    return model


SIX = {"c": np.float32(6)}
BRANCH = "then_branch = a() => (float[] t) {t = Relu(m)}, else_branch = b() => (float[] e) {e = Identity(x)}"


@pytest.mark.parametrize(
    "model, reason",
    [
        (parsed_model(BOUNDED, c=np.float32(-1)), "its limits cross"),
        (parsed_model(BOUNDED, opset=10, **SIX), "it needs opset 11"),
        (parsed_model("m = Min(x, c) r = Relu(m) y = Add(r, m)", **SIX), "'m' has other readers"),
        (parsed_model(f"m = Min(x, c) y = If<{BRANCH}>(flag)", "float[2] x, bool flag", **SIX), "has other readers"),
        (as_output(parsed_model(BOUNDED, **SIX)), "'m' gives an output of the graph"),
        (as_input(parsed_model(BOUNDED, **SIX)), "a caller can override 'c'"),
    ],
)
def test_a_near_miss_changes_nothing_and_tells_why(documented, model, reason, caplog):
    before = model.SerializeToString()
    with caplog.at_level(logging.DEBUG):
        applied(model, documented)
    assert model.SerializeToString() == before
    assert reason in caplog.text


@pytest.mark.parametrize("body, c", [(BOUNDED, [6, 5, 4, 3]), ("m = Min(x, c, x) y = Relu(m)", 6)])
def test_another_structure_is_no_match(documented, body, c):
    assert applied(parsed_model(body, c=np.float32(c)), documented) == ["Min", "Relu"]


def test_a_name_that_occurs_twice_is_one_value():
    root = graph_of(parsed_model("a = Neg(x) b = Mul(a, x) y = Mul(b, a)"))
    pattern = P.Mul("v", P.Neg("v"))
    assert match(pattern, Value(root, "b")) == {"v": "x"}
    assert match(pattern, Value(root, "y")) is None


def test_a_rule_that_gives_up_late_has_changed_no_weight():
    @rule(P.Neg(P.Mul("x", P.constant("c")).named("product")))
    def fold_sign(op, product, c):
        op.set_constants(product, {1: -c.constant})
        return require(None, "it has changed its mind")

    model = parsed_model("m = Mul(x, c) y = Neg(m)", **SIX)
    assert applied(model, fold_sign) == ["Mul", "Neg"]
    np.testing.assert_array_equal(run(model, X), -6 * X)


def test_a_value_knows_its_place():
    root = graph_of(parsed_model("c = Concat<axis=2>(x, x) y = Mul(c, k)", k=np.float32(2)))
    x, c, k = (Value(root, name) for name in "xck")
    assert (c.producer.op_type, [user.op_type for user in c.users]) == ("Concat", ["Mul"])
    assert c.shape[2] == x.shape[2] * 2
    assert (c.size(1), c.size(2), c.constant, k.scalar) == (2, None, None, 2)


def test_only_the_lowering_is_told_the_target():
    assert not {"target", "strategy"} & set(Job.__dataclass_fields__)


def test_more_bidirectional_layers_take_no_more_sweeps(monkeypatch):
    counts, index = [], editor.ModelIndex
    monkeypatch.setattr(editor, "ModelIndex", lambda *arguments: counts.append(layers) or index(*arguments))
    for layers in (2, 12):
        model = bidirectional_chain(layers)
        fixed = fix(model, fold=True, verify=False)
        assert ops(fixed).count("GRU") == layers
    assert counts.count(2) == counts.count(12)
    x = random_array([5, 2, 4])
    np.testing.assert_allclose(run(fixed, x), run(model, x), atol=1e-5)
