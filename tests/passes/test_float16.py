"""`--float16`. The expected values are those of the float32 model."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from lab.cases.onnx_layers import layer_model, random_array
from support import STRATEGIES, assert_close, assert_safe_for_cuda, nodes, ops, parsed_model, run, sampled
from tf2onnx_ctpad import CtpadError, CtpadWarning, check, fix
from tf2onnx_ctpad.float16 import step as half_precision
from tf2onnx_ctpad.float16.rewrite import Vetoes
from tf2onnx_ctpad.shapes.traits import ONNX_OPS

FOLLOWERS = {op: traits.float16_opset for op, traits in ONNX_OPS.items() if traits.float16_opset}

W, X = random_array([2, 2, 3, 3]), random_array([1, 2, 6, 6])


def parsed(body, opset=17, inputs="float[N,2,H,W] x", **constants):
    header = f'<ir_version: 8, opset_import: ["": {opset}]> g({inputs}) => (float[?,?,?,?] y)'
    model = onnx.parser.parse_model(f"{header} {{{body}}}")
    for name, value in ({"w": W} | constants).items():
        value = np.asarray(value)
        model.graph.initializer.append(
            numpy_helper.from_array(value.astype("f") if value.dtype == float else value, name)
        )
    return model


def in_float16(model):
    """The names of the nodes that compute in it."""
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    halves = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [node.name for node in nodes(model) if node.output[0] in halves and node.op_type != "Cast"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_with_every_strategy(strategy, library):
    model = layer_model(X.shape, W, random_array([2]), strides=[2, 2], pads=[0, 0, 1, 1])
    half = fix(model, strategy=strategy, float16=True, float16_range=(-1, 1))
    onnx.checker.check_model(half, full_check=True)
    assert (list(half.graph.input), list(half.graph.output)) == (list(model.graph.input), list(model.graph.output))
    assert ops(half).count("Cast") == 2 and TensorProto.FLOAT not in {item.data_type for item in half.graph.initializer}
    for registered in (None, library):
        assert_close(run(half, X, registered), run(model, X), 2e-3)
    assert_safe_for_cuda(fix(half))


KEPT = {
    "overflow": ("a = Conv(x, w) b = Mul(a, k) c = Div(b, k) y = Conv(c, w)", {"k": 3e4}, ["a", "y"], "overflow"),
    "tiny constant": ("a = Conv(x, w) b = Add(a, k) y = Conv(b, w)", {"k": 1e-9}, ["a", "y"], "does not fit"),
    "tiny values": ("a = Mul(x, k) b = Conv(a, w) c = Div(b, k) y = Conv(c, w)", {"k": 1e-7}, ["y"], "too small"),
    "statistics": ("a = Conv(x, w) m = ReduceMean<axes=[2,3]>(a) b = Sub(a, m) y = Conv(b, w)", {}, ["a", "y"], "sums"),
    "large mean": (
        "a = Conv(x, w, k) b = BatchNormalization(a, one, one, k, one) y = Conv(b, w)",
        {"k": [3e3, 3e3], "one": [1.0, 1.0]},
        ["y"],
        "accuracy",
    ),
    "offset": ("a = Conv(x, w) b = Conv(a, w) y = Add(b, k)", {"k": [[[2000.0]], [[0.0]]]}, ["a"], "accuracy"),
    "no kernel": ("a = Conv(x, w) b = Atan(a) y = Conv(b, w)", {}, ["a", "y"], "on the GPU"),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_stays_float32_is_named(name, cli, tmp_path):
    body, constants, halves, reason = KEPT[name]
    onnx.save(parsed(body, **constants), tmp_path / "m.onnx")
    result = cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "half.onnx", "--float16", "--range", "-1,1", "--check")
    assert result.code == 0 and reason in result.out and "Verified against the float32 model" in result.out, result
    assert in_float16(onnx.load(tmp_path / "half.onnx")) == halves


def test_the_range_of_the_inputs_counts_and_check_sees_an_overflow_on_the_cpu(cli, tmp_path):
    model = parsed("a = Conv(x, w) b = Mul(a, k) c = Div(b, k) y = Conv(c, w)", k=1e3)
    report = check(fix(model, float16=True, float16_range=(-1, 1)), model, ranges={"x": (0, 255)}, provider="cpu")
    assert "NaN or Inf" in report.after.worst.problem
    onnx.save(model, tmp_path / "m.onnx")
    assert cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "half.onnx", "--float16", "--range", "0,255").code == 0
    assert check(tmp_path / "half.onnx", model, ranges={"x": (0, 255)}).passed


def test_an_overflow_that_was_not_foreseen_is_a_finding(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(half_precision, "measure_vetoes", lambda model, inputs: Vetoes())
    model = parsed("a = Conv(x, w) b = Mul(a, k) c = Div(b, k) y = Conv(c, w)", k=6e4)
    with pytest.raises(CtpadError, match="NaN or Inf"):
        fix(model, float16=True, float16_range=(-1, 1))
    onnx.save(model, tmp_path / "m.onnx")
    assert cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "half.onnx", "--float16", "--range", "-1,1").code == 1


def test_external_weights_and_a_second_run(cli, tmp_path):
    onnx.save(parsed("a = Conv(x, w) y = Relu(a)"), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    result = cli(
        "fix", tmp_path / "m.onnx", "-o", tmp_path / "half.onnx", "--float16", "--range", "-1,1", "--check", "--json"
    )
    assert json.loads(result.out)["passed"] and in_float16(onnx.load(tmp_path / "half.onnx")) == ["a", "y"]
    with pytest.warns(CtpadWarning, match="--float16 has no effect"):
        assert fix(tmp_path / "half.onnx", float16=True, float16_range=(-1, 1)) == onnx.load(tmp_path / "half.onnx")


@pytest.mark.filterwarnings("ignore:--float16 has no effect")
def test_an_error_that_builds_up_over_many_nodes_keeps_them_in_float32():
    steps = " ".join(f"v{index + 1} = Add(v{index}, k)" for index in range(60))  # each rounds most of `k` away
    model = parsed(f"v0 = Conv(x, w) {steps} y = Neg(v60)", k=4e-4)
    assert check(fix(model, float16=True, float16_range=(-1, 1)), model, before=False).passed


def test_the_size_of_the_inputs_must_be_given(refused, tmp_path, monkeypatch):
    model = parsed("y = Conv(x, w)")
    onnx.save(model, tmp_path / "m.onnx")
    assert "--range" in refused("fix", tmp_path / "m.onnx", "-o", tmp_path / "half.onnx", "--float16")
    assert not (tmp_path / "half.onnx").exists()
    with pytest.raises(CtpadError, match="float16_range"):
        fix(model, float16=True)
    assert "Cast" in ops(fix(model, float16=True, float16_range={"x": (0, 255)}))
    pixels = parsed_model("a = Cast<to=1>(x) y = Conv(a, w)", "uint8[1,2,8,8] x", w=random_array([2, 2, 3, 3]))
    assert ops(fix(pixels, float16=True)).count("Cast") > 1  # Its type gives its range.
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(CtpadError, match="must run the model"):
        fix(model, float16=True, float16_range=(0, 1))


def test_python_takes_data_and_logs_what_stayed(caplog):
    model = parsed("a = Conv(x, w) b = Mul(a, k) c = Div(b, k) y = Conv(c, w)", k=1e3)
    with caplog.at_level("INFO", "tf2onnx_ctpad"):
        half = fix(model, float16=True, float16_data=X * 255)
    assert "could overflow" in caplog.text
    assert_close(run(half, X * 255), run(model, X * 255), 3e-3)


@pytest.mark.parametrize("start, scale", [("Relu(x)", 1), ("MatMul(x, v)", 1), ("MatMul(x, v)", 1e5)])
def test_a_transposed_operand_of_a_product_loads_on_cuda(start, scale, place):
    body = f"a = {start} t = Transpose<perm=[1,0,2,3]>(a) y = MatMul(t, m) z = Conv(x, w)"
    model = parsed(body, inputs="float[1,2,6,6] x", v=random_array([6, 6]), m=random_array([6, 3]) * scale)
    half = fix(model, float16=True, float16_range=(-1, 1))
    assert place(half)[0].copies == 0
    assert_close(run(half, X), run(model, X), 3e-3)


def follower(op, opset):
    """The op's call on `a`, in the spelling of that opset."""

    def listed(first, attribute, name):
        return f"(a, {name})" if opset >= first else f"<{attribute}>(a)"

    calls = {
        **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "PRelu"), "(a, three)"),
        **dict.fromkeys(("MaxPool", "AveragePool"), "<kernel_shape=[2,2]>(a)"),
        **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), "<blocksize=1>(a)"),
        **dict.fromkeys(("Reshape", "Tile", "Expand"), "(a, sizes)"),
        "BatchNormalization": "(a, two, two, two, two)",
        "LayerNormalization": "(a, four)",
        "Concat": "<axis=1>(a, a)",
        "Squeeze": listed(13, "axes=[0]", "zero"),
        "Unsqueeze": listed(13, "axes=[0]", "zero"),
        "Split": "<num_outputs=2>(a)" if opset >= 18 else "(a)",
        "Slice": listed(10, "starts=[0], ends=[1]", "zero, one"),
        "Pad": listed(11, "pads=[0,0,0,1,0,0,0,0]", "pads"),
        "Gather": "(a, zero)",
        "Resize": "(a, scales)" if opset == 10 else "(a, none, scales)",
        "Upsample": listed(9, "scales=[1.0,1.0,2.0,2.0]", "scales"),
        "Where": "(flag, a, three)",
        "Clip": "(a, three)",
        "Pow": "(a, three)",
    }
    return f"{'b, unread' if op == 'Split' else 'b'} = {op}{calls.get(op, '(a)')}"


@pytest.mark.parametrize("opset", sampled([7, 15, 20, 9, 10, 11, 12, 13, 17, 18], 3))
def test_no_op_leaves_the_gpu(opset, place, monkeypatch):
    monkeypatch.setattr(half_precision, "measure_vetoes", lambda model, inputs: Vetoes())
    monkeypatch.setattr("tf2onnx_ctpad.fixing.verify_rewrite", lambda *arguments: None)
    monkeypatch.setattr("tf2onnx_ctpad.fixing.require_to_run", lambda model: None)  # They are only placed, never run.
    constants = {"three": 3.0, "two": [1.0] * 2, "four": [1.0] * 4, "sizes": [2, 2, 4, 4], "zero": [0], "one": [1]}
    constants |= {
        "pads": [0, 0, 0, 1, 0, 0, 0, 0],
        "scales": [1.0, 1, 2, 2],
        "none": np.zeros(0),
        "flag": [True, False] * 2,
    }
    first = {
        op: min(s.since_version for s in onnx.defs.get_all_schemas_with_history() if s.name == op) for op in FOLLOWERS
    }
    names = [op for op in FOLLOWERS if max(first[op], FOLLOWERS[op]) <= opset and (op != "Upsample" or opset < 10)]
    models = []
    for op in names:
        inputs = f"float[{1 if op == 'Squeeze' else 2},2,6,6] x"
        models.append(parsed(f"a = Conv(x, w) {follower(op, opset)} y = Tanh(b)", opset, inputs, **constants))
        models[-1].graph.output[0].type.tensor_type.ClearField("shape")
    halves = [fix(model, float16=True, float16_range=(-1, 1)) for model in models]
    assert [op for op, half in zip(names, halves, strict=True) if "b" not in in_float16(half)] == []
    answers = place(*models, *halves)
    assert [
        op
        for op, single, half in zip(names, answers, answers[len(names) :], strict=False)
        if half.copies > single.copies
    ] == []


ATTENTION = (
    "a = Conv(x, w) t = Transpose<perm=[0,1,3,2]>(a) s = MatMul(a, t) u = Mul(s, k) p = Softmax(u) y = MatMul(p, a)"
)


@pytest.mark.parametrize("gain, is_narrowed", [(0.1, True), (3e4, False)])
def test_attention_is_measured(gain, is_narrowed):
    model = parsed(ATTENTION, inputs="float[N,2,H,6] x", k=gain)
    half = fix(model, float16=True, float16_data=X)
    assert ("u" in in_float16(half)) == is_narrowed
    assert_close(run(half, X), run(model, X), 5e-3)


def test_a_sum_over_a_dynamic_axis_does_not_overflow_on_a_long_input():
    body = "c = Conv(x, w) a = Abs(c) t = Transpose<perm=[0,1,3,2]>(a) s = MatMul(t, a) y = Sqrt(s)"
    model, x = parsed(body, inputs="float[N,2,H,6] x"), random_array([1, 2, 200_000, 6])
    half = fix(model, float16=True, float16_range=(-1, 1))
    assert "c" in in_float16(half) and "s" not in in_float16(half)
    assert check(half, model, data=x, before=False).passed
