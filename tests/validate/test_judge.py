"""`check` must be hard to fool, and fair to a right model. Each pair is a source and a model, in ONNX's text form."""

import json
import re

import numpy as np
import onnx
import onnx.parser
import pytest

from tf2onnx_ctpad import check

IMAGE = "float[1,8,8,2] x"
LABELS, PIXELS, MASK = "int64[1,8,8] y", "uint8[1,8,8,2] y", "bool[1,8,8,2] y"


def model(body, output="float[1,8,8,2] y", inputs=IMAGE):
    """`#2.5` stands for a float constant, and `#{1,2}` for one with a value for each channel."""
    constants = {}

    def named(match):
        name = f"c{len(constants)}"
        constants[name] = f"float[2] {match[1]}" if "," in match[1] else f"float {{{match[1]}}}"
        return name

    body = re.sub(r"#(\{.*?\}|[-\d.e]+)", named, body).replace(";", "\n")
    header = "\n".join(f"{name} = Constant<value = {value}>()" for name, value in constants.items())
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 15]> g ({inputs}) => ({output}) {{{header}\n{body}}}'
    )


def flagged(when_on):
    return model(f"on = {when_on}; y = Where(training, on, x)", inputs=f"{IMAGE}, bool training")


def quantized(step):
    return model(f"q = QuantizeLinear(x, #{step}); y = DequantizeLinear(q, #{step})")


def noisy(scale=1.0, mean=0.0):
    return model(f"n = RandomNormalLike<scale = {scale}, mean = {mean}>(x); y = Add(x, n)")


SAME = model("y = Identity(x)")
TIED = "m = ReduceMax<axes = [3]>(x); e = Mul(m, #{1,%s}); y = ArgMax<axis = 3, keepdims = 0>(e)"
MASKED = "c = %s(x); m = Add(x, #-1e9); e = Concat<axis = 3>(m, c); y = ArgMax<axis = 3, keepdims = 0>(e)"
WRONG = {
    "the branch of a true flag": (flagged("Neg(x)"), flagged("Abs(x)")),
    "negative inputs": (model("y = Relu(x)"), SAME),
    "a small channel": (model("y = Mul(x, #{1e6,1})"), model("y = Mul(x, #{1e6,1.5})")),
    "a coarse quantizer": (model("y = Relu(x)"), quantized(0.25)),
    "a coarser quantizer": (quantized(0.0078125), quantized(0.125)),
    "float16 for float32": (SAME, model("y = Cast<to = 10>(x)", "float16[1,8,8,2] y")),
    "int32 for int64": (
        model(TIED % 2, LABELS),
        model(TIED.replace("y =", "l =") % 2 + "; y = Cast<to = 6>(l)", "int32[1,8,8] y"),
    ),
    "a tiny output far behind a Tanh": (
        model("t = Tanh(x); y = Mul(t, #1e-7)"),
        model("t = Tanh(x); y = Mul(t, #2e-7)"),
    ),
    "labels that are not tied": (model(TIED % 1.01, LABELS), model(TIED % 0.99, LABELS)),
    "a mask that is off by one": (
        model("b = Greater(x, #0.5); y = Cast<to = 2>(b)", PIXELS),
        model("b = Greater(x, #0.6); y = Cast<to = 2>(b)", PIXELS),
    ),
    "zeros on the wrong side": (
        model("r = Relu(x); y = Greater(r, #0)", MASK),
        model("r = Relu(x); y = GreaterOrEqual(r, #0)", MASK),
    ),
    "pixels two steps off": (
        model("a = Abs(x); p = Mul(a, #250); y = Cast<to = 2>(p)", PIXELS),
        model("a = Abs(x); p = Mul(a, #250); q = Add(p, #2); y = Cast<to = 2>(q)", PIXELS),
    ),
    "a true flag, on negative inputs": (flagged("Relu(x)"), flagged("Abs(x)")),
    "labels beside a masked class": (
        model(MASKED % "Identity", LABELS),
        model(MASKED % "Neg", LABELS),
    ),
    "negative integers": (
        model("y = Identity(x)", "int32[9] y", "int32[9] x"),
        model("y = Abs(x)", "int32[9] y", "int32[9] x"),
    ),
    "a large random output": tuple(
        model(f"n = RandomNormalLike(x); y = Add(n, #{mean})", "float[1,800,800,2] y", "float[1,800,800,2] x")
        for mean in (0, 1)
    ),
    "beside a mask": tuple(model(f"t = {op}(x); y = Add(t, #{{0,-1e9}})") for op in ("Tanh", "Softsign")),
    "a steady channel beside a noisy one": tuple(
        model(f"n = RandomNormalLike(x); m = Mul(n, #{{0,1}}); t = Mul(x, #{gain}); y = Add(t, m)")
        for gain in (1, 1.01)
    ),
    "a frozen draw": (noisy(), SAME),
    "a draw where there is none": (SAME, noisy()),
    "another spread": (noisy(), noisy(scale=1.5)),
    "another mean": (noisy(), noisy(mean=0.5)),
}
RIGHT = {
    "float16 inside": (model("y = Tanh(x)"), model("h = Cast<to = 10>(x); t = Tanh(h); y = Cast<to = 1>(t)")),
    "pixels one step off": (
        model("a = Abs(x); p = Mul(a, #250); y = Cast<to = 2>(p)", PIXELS),
        model("a = Abs(x); p = Mul(a, #250); r = Round(p); y = Cast<to = 2>(r)", PIXELS),
    ),
    "flips at ties": (model(TIED % 1.000001, LABELS), model(TIED % 0.999999, LABELS)),
    "a channel that cancels to nearly nothing": (
        model("a = Add(x, #{0,3}); b = Sub(a, #{0,3.99}); y = Relu(b)"),
        model("b = Sub(x, #{0,0.99}); y = Relu(b)"),
    ),
    "an empty mask": (
        model("a = Sub(x, #17); e = Exp(a); d = Add(e, #1); y = Div(e, d)"),
        model("a = Sub(x, #17); y = Sigmoid(a)"),
    ),
    "values that underflow": (
        model("a = Sub(x, #{0,100}); y = Exp(a)"),
        model("a = Sub(x, #{0,100}); e = Exp(a); t = Mul(#1e-19, #1e-19); y = Max(e, t)"),
    ),
    "the same quantizer": (quantized(0.0078125), quantized(0.0078125)),
    "random draws": (noisy(), noisy()),
}


@pytest.mark.parametrize("name", [*WRONG, *RIGHT])
def test_verdict_also_through_a_bundle(name, tmp_path):
    source, checked = (WRONG | RIGHT)[name]
    report = check(checked, source, before=False, save_reference=tmp_path / "r.npz")
    assert report.passed == check(checked, tmp_path / "r.npz").passed == (name in RIGHT), report.findings()
    json.loads(report.to_json(), parse_constant=pytest.fail)


def test_a_given_range_or_value_is_kept_to():
    assert check(*WRONG["negative inputs"], ranges={"x": (0, 1)}).passed
    assert check(*WRONG["the branch of a true flag"], values={"training": False}).passed


def test_a_source_that_needs_positive_inputs_is_not_given_others():
    report = check(model("s = Sqrt(x); y = Max(s, #0)"), model("y = Sqrt(x)"))
    assert report.passed and "not tried on negative values" in report.notes[0]


@pytest.mark.parametrize(
    "name", ["negative inputs", "a small channel", "labels that are not tied", "a mask that is off by one"]
)
def test_no_tolerance_is_advised_that_would_pass_anything(name):
    assert "--atol" not in " ".join(check(*WRONG[name][::-1]).findings())


@pytest.mark.parametrize("name, text", [("random draws", "is random"), ("flips at ties", "flip at a tie")])
def test_allowances_are_named(name, text):
    assert text in " ".join(check(*RIGHT[name][::-1]).findings())


def test_the_first_op_is_named_whatever_the_model_calls_it(cli, tmp_path):
    source = model("a = Tanh(x); b = Softmax<axis = 2>(a); c = Exp(b); y = Add(c, a)")
    moved = "t = Transpose<perm = [0,3,1,2]>(x); k = Tanh(t); l = Softmax<axis = 2>(k); m = Exp(l); n = Add(m, k)"
    onnx.save(source, tmp_path / "source.onnx")
    onnx.save(model(f"{moved}; y = Transpose<perm = [0,2,3,1]>(n)"), tmp_path / "m.onnx")
    result = cli("check", tmp_path / "m.onnx", tmp_path / "source.onnx", "--html", tmp_path / "r.html")
    assert result.code == 1 and "first op to diverge is 'b' (Softmax)" in result.out
    page = (tmp_path / "r.html").read_text()
    assert page.count('alt="output"') == 2 and re.search(r'grows along.*<td>a</td>.*"fail"><td>b</td>', page)


def test_a_small_channel_and_a_fused_bias_are_blamed_on_their_own_ops():
    assert check(*WRONG["a small channel"][::-1]).first_divergent_op == "y"
    fused = model("m = Mul(x, #3); b = Add(m, #{1,2}); y = Tanh(b)")
    assert check(model("a = Add(x, #{0.5,0.1}); b = Mul(a, #3); y = Tanh(b)"), fused).first_divergent_op == "b"


def test_sizes_are_refused_before_they_are_allocated(refused, tmp_path):
    onnx.save(model("y = Identity(x)", "float[n,h,w,2] y", "float[n,h,w,2] x"), path := tmp_path / "m.onnx")
    assert "too large" in refused("check", path, path, "--shape", "1,900000,900000,2")
    with (tmp_path / "x.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "<f4", "fortran_order": False, "shape": (1, 10**6, 10**6, 2)}
        )
    assert "too large" in refused("check", path, path, "--data", tmp_path / "x.npy")


@pytest.mark.parametrize("scale, passes", [(1, True), (1.003, False)])
def test_an_instance_normalization_earns_no_allowance_against_an_onnx_file(scale, passes):
    def normalised(scale):
        body = f"y = InstanceNormalization(x, #{{{scale},{scale}}}, #{{0,0}})"
        return model(body, "float[1,2,1024,1024] y", "float[1,2,1024,1024] x")

    assert check(normalised(scale), normalised(1), before=False).passed == passes


def test_every_data_file_counts(cli, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in zip(("source.onnx", "m.onnx"), WRONG["negative inputs"], strict=True):
        onnx.save(content, name)
    np.save("negative.npy", np.linspace(-1, 0, 128, dtype="f").reshape(1, 8, 8, 2))
    np.save("positive.npy", -np.load("negative.npy"))
    command = ["check", "m.onnx", "source.onnx", "--data"]
    assert cli(*command, "positive.npy", "--data", "positive.npy").code == 0
    for first in ("negative.npy", "x=negative.npy"):
        assert cli(*command, first, "--data", first.replace("negative", "positive")).code == 1
    assert "missing.npy" in refused(*command, "missing.npy", "--data", "positive.npy")
