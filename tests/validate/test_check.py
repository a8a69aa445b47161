"""`check` and `bench`, with ONNX files as the source, so that TensorFlow is not needed."""

import base64
import json
import pickle
import re
import struct
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from lab.cases.onnx_layers import layer_model, make_model, random_array
from support import assert_close, ops, run
from tf2onnx_ctpad import CtpadError, check, fix, session
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.validate.check import flow
from tf2onnx_ctpad.validate.comparison import Tolerance, compare

W = random_array([2, 2, 3, 3], 1)


def decoder(second_pads=(0, 0, 1, 1), second_weights=W, last="Identity", shape=("n", 2, "h", "w"), scale=1):
    graph = [
        helper.make_node("ConvTranspose", ["x", "w1"], ["a"], "first", strides=[2, 2], pads=[0, 0, 1, 1]),
        helper.make_node("Tanh" if scale == 1 else "Relu", ["a"], ["b"]),
        helper.make_node("ConvTranspose", ["b", "w2"], ["c"], "second", strides=[2, 2], pads=second_pads),
        helper.make_node(last, ["c"], ["y"]),
    ]
    return make_model(graph, {"x": shape}, {"y": 4}, {"w1": W * np.float32(scale), "w2": second_weights})


def nudged():
    weights = W.copy()
    weights[1, 0, 2, 1] += 0.02
    return weights


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in (("old", decoder()), ("good", fix(decoder())), ("shifted", decoder((1, 1, 0, 0)))):
        onnx.save(model, f"{name}.onnx")
    return tmp_path


def test_a_right_model_passes_at_several_sizes():
    report = check(fix(decoder()), decoder(), provider="cpu", repeat=3)
    assert report.passed and report.after.bits_repeat and not report.warnings and report.gpu is None
    assert [trial["x"] for trial in report.trials] == [[1, 2, 32, 32], [2, 2, 64, 32], [1, 2, 33, 35]]
    assert (report.before, report.after.layers_off_gpu, report.after.layers) == (None, 0, 2)
    assert report.after.latency_ms > 0


@pytest.mark.parametrize("scale", [1, 1e-6, 1e4])
@pytest.mark.parametrize("strategy", ["crop", "subpixel"])
@pytest.mark.parametrize("fault", [{"second_pads": (1, 1, 0, 0)}, {"second_weights": nudged()}], ids=["shift", "nudge"])
def test_a_fault_fails_at_any_scale_and_its_layer_is_named(fault, strategy, scale):
    source = decoder(scale=scale)
    assert check(fix(source, strategy=strategy), source, before=False).passed
    report = check(fix(decoder(**fault, scale=scale), strategy=strategy), source, before=False)
    assert (report.passed, report.first_divergent_op, report.passes_without_optimiser) == (False, "second", False)


def test_a_fault_outside_the_layers_blames_none_of_them():
    assert check(decoder(last="Neg"), decoder()).first_divergent_op not in ("first", "second")


@pytest.mark.parametrize(
    "model, problem", [(decoder(last="Sqrt"), "NaN"), (decoder((0, 0, 0, 0)), "shape")], ids=["NaN", "shape"]
)
def test_no_tolerance_mends_a_nan_or_a_shape(model, problem):
    report = check(model, decoder(), atol=1e9)
    assert not report.passed and problem in report.after.worst.problem
    json.loads(report.to_json(), parse_constant=pytest.fail)


def test_the_stated_tolerance_is_the_one_that_passes(files, cli):
    onnx.save(decoder(second_weights=nudged()), "nudged.onnx")
    failure = cli("check", "nudged.onnx", "old.onnx")
    needed = float(re.search(r"would pass with --atol (\S+)\.\n", failure.out)[1])
    assert failure.code == 1 and "first op to diverge is 'second'" in failure.out
    assert [cli("check", "nudged.onnx", "old.onnx", "--atol", needed * factor).code for factor in (1, 0.98)] == [0, 1]


def test_integers_are_compared_in_steps_without_wrapping():
    difference = compare("y", 0, np.int8([-128, 5]), np.int8([127, 5]), Tolerance(), step=0.1)
    assert (difference.max_error, difference.unit, difference.worst_index, difference.passed) == (
        255,
        "steps",
        (0,),
        False,
    )
    assert compare("y", 0, np.uint8([3]), np.uint8([4]), Tolerance(), step=0.1).passed
    assert not compare("class", 0, np.int64([3]), np.int64([4]), Tolerance()).passed


def test_a_constant_reference_is_no_pass_and_a_nearly_constant_one_gets_a_warning():
    empty_mask = decoder(second_weights=W * 1e-9, last="Sigmoid")
    with pytest.raises(CtpadError, match=r"nothing was tested.*constant for 'y'.*give real --data"):
        check(empty_mask, empty_mask)
    assert not check(decoder(last="Sigmoid"), empty_mask).passed
    x = np.zeros((1, 2, 40, 40), np.float32)
    x[0, 0, 0, 0] = 1
    assert "nearly constant" in check(decoder(), decoder(), data=x).warnings[0]


def test_repeat_notices_changing_bits():
    noisy = decoder(last="RandomUniformLike")
    assert check(noisy, decoder(), repeat=2).after.bits_repeat is False


def test_cuda_without_a_gpu_is_an_error_and_not_a_fallback(files, refused):
    if availability.cuda_problem() is None:
        pytest.skip("this machine has a working GPU")
    for command in (
        ["check", "good.onnx", "old.onnx"],
        ["bench", "old.onnx"],
        ["fix", "old.onnx", "-o", "new.onnx", "--check"],
    ):
        assert "CUDA is not usable" in refused(*command, "--provider", "cuda")
    assert not (files / "new.onnx").exists()
    with pytest.raises(CtpadError, match="CUDA is not usable"):
        session("good.onnx", provider="cuda")


def test_session(files):
    opened, x = session("good.onnx", reproducible=True), random_array([1, 2, 3, 3])
    assert opened.get_session_options().use_deterministic_compute and not opened._enable_fallback
    assert_close(opened.run(None, {"x": x})[0], run(decoder(), x))


def test_the_cuda_report_rehearsed_on_the_cpu(files, cli, monkeypatch):
    """With the CPU provider standing in, the profiler must find every layer off the GPU."""
    real = sessions.open_session
    monkeypatch.setattr(availability, "cuda_problem", lambda: None)
    monkeypatch.setattr(availability, "gpu_name", lambda: "a stand-in")
    monkeypatch.setattr(
        sessions, "open_session", lambda model, _, options=None: real(model, sessions.SessionSettings(), options)
    )
    report = flow.check("good.onnx", "old.onnx", provider="cuda")
    assert (report.gpu, report.after.layers_off_gpu) == ("a stand-in", 2)
    assert ("second", "ConvTranspose", availability.CPU) in [(n.name, n.op, n.provider) for n in report.after.placement]
    assert "second (ConvTranspose)" in cli("check", "good.onnx", "old.onnx").out


def test_input_flags(files, cli):
    inputs = [
        helper.make_tensor_value_info("gain:0", TensorProto.FLOAT, []),
        helper.make_tensor_value_info("training", TensorProto.BOOL, []),
    ]
    model = decoder()
    model.graph.input.extend(inputs)
    onnx.save(model, "flags.onnx")
    arguments = ["--shape", "2,2,3,5", "--range", "-9,-8", "--value", "training=True", "--value", "gain=1.5"]
    assert cli("check", "flags.onnx", "flags.onnx", *arguments, "--save-reference", "r.npz").code == 0
    x, gain, training = (np.load("r.npz")[f"trial0_input{index}"] for index in range(3))
    assert (x.shape, gain, training) == ((2, 2, 3, 5), 1.5, True) and -9 <= x.min() < x.max() <= -8


def test_float64_data_just_works(files, cli):
    x = np.asfortranarray(np.random.default_rng(0).random((1, 2, 3, 4)))
    np.save("x.npy", x)
    np.savez("x.npz", **{"x:0": x.astype(">f8")})
    for name in ("x.npy", "x.npz"):
        assert json.loads(cli("check", "good.onnx", "old.onnx", "--data", name, "--json").out)["trials"] == [
            {"x": [1, 2, 3, 4]}
        ]


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"image": np.zeros((1, 2, 3, 4))}, r"names 'image'.*takes: x \(float32, \[\?, 2, \?, \?\]\)"),
        ({"x": np.zeros((2, 3, 4))}, r"has shape \[2, 3, 4\], but the model expects x \(float32, \[\?, 2"),
        ({"x": np.zeros((1, 2, 3, 4), np.uint8)}, "has dtype uint8, but the model expects x .float32"),
        ({"x": np.full((1, 2, 3, 4), 1e300)}, "too large"),
        ({"x": np.array([{}], object)}, "pickled"),
        ({"x": np.zeros((0, 2, 3, 4))}, "nothing to compare"),
        (None, "Pickles are refused"),
    ],
)
def test_bad_data(files, refused, arrays, message):
    if arrays:
        np.savez("x.npz", **arrays)
    else:
        (files / "x.npz").write_bytes(pickle.dumps([1]))
    assert re.search(message, refused("check", "good.onnx", "old.onnx", "--data", "x.npz"))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--shape", "1,3,4,4"], "expects x"),
        (["--shape", "wide"], "expected a shape"),
        (["--range", "2,1"], "low one first"),
        (["--value", "training=1"], "not an input"),
        (["--atol", "nan"], "finite"),
        (["--repeat", "0"], "at least 1"),
        (["--onnx", "old.onnx"], "one source"),
    ],
)
def test_bad_flags(files, refused, arguments, message):
    assert message in refused("check", "good.onnx", "old.onnx", *arguments)


def test_bundles(files, cli, refused):
    assert cli("check", "good.onnx", "old.onnx", "--save-reference", "r.npz").code == 0
    assert [cli("check", name, "--reference", "r.npz").code for name in ("good.onnx", "shifted.onnx")] == [0, 1]
    assert "its own inputs" in refused("check", "good.onnx", "r.npz", "--seed", 1)
    arrays = dict(np.load("r.npz"))
    np.savez("newer.npz", **arrays | {"manifest": str(arrays["manifest"]).replace('"version": 1', '"version": 2')})
    np.savez("data.npz", x=np.zeros(1))
    assert "format version 2" in refused("check", "good.onnx", "--reference", "newer.npz")
    assert "not a reference bundle" in refused("check", "good.onnx", "--reference", "data.npz")


def test_fix_check_in_place_compares_with_the_file_as_it_was(files, cli):
    report = json.loads(cli("fix", "old.onnx", "-o", "old.onnx", "--check", "--json").out)
    assert (report["passed"], report["before"]["layers_off_gpu"], report["after"]["layers_off_gpu"]) == (True, 2, 0)


def test_html_shows_a_wrong_border_and_escapes_names(files, cli):
    x = np.zeros((1, 2, 500, 500), np.float32)
    x[..., 0] = 1
    np.save("x.npy", x)
    for name, weights in (("a", W), ("b", nudged())):
        model = layer_model(x.shape, weights, pads=[1] * 4)
        model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = "<script>y</script>"
        onnx.save(model, f"{name}.onnx")
    assert cli("check", "b.onnx", "a.onnx", "--data", "x.npy", "--html", "r.html").code == 1
    page = (files / "r.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "http" not in re.sub(r"base64,[^\"]+", "", page)
    pictures = []
    for png in map(base64.b64decode, re.findall(r"base64,([^\"]+)", page)):
        width, height = struct.unpack(">2I", png[16:24])
        rows = np.frombuffer(zlib.decompress(png[41:-16]), np.uint8).reshape(height, -1)
        pictures.append(rows[:, 1:].reshape(height, width, 3)[..., 0] > 150)
    assert pictures[0][:, 0].all() and not pictures[0][:, 1:].any()


@pytest.mark.parametrize("name", ["old.onnx", "good.onnx"])
def test_bench_writes_the_fastest_variant_that_agrees(files, cli, name, library):
    result = cli("bench", name, "-o", "best.onnx", "--runs", 3, "--shape", "1,2,8,8", "--json", "--provider", "cpu")
    report = json.loads(result.out)
    variants = {item["variant"]: item for item in report["candidates"]}
    assert result.code == 0 and list(variants) == ["as it is", "crop", "grow", "subpixel", "kernel", "explicit"]
    assert all(variant["agrees"] and variant["timing_ms"]["runs"] == 3 for variant in variants.values())
    assert (variants["grow"]["nodes"], variants["explicit"]["layers_off_gpu"]) == (4, 2)
    assert variants[report["fastest"]]["timing_ms"]["median"] == min(
        v["timing_ms"]["median"] for v in variants.values()
    )
    assert len(ops(onnx.load("best.onnx"))) <= variants[report["fastest"]]["nodes"]
    assert check("best.onnx", "old.onnx").passed


def test_bench_does_not_choose_a_variant_that_differs(files, cli):
    x = random_array([1, 2, 4, 4])
    x[0, 0, 1, 1] = np.nan  # which zero taps spread further
    np.save("x.npy", x)
    result = cli("bench", "good.onnx", "--runs", 1, "--data", "x.npy")
    assert result.code == 1 and re.search(r"grow .*DIFFER", result.out) and "Fastest: grow" not in result.out
