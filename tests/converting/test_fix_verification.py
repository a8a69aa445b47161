"""Plain `fix` tries what it writes, says what it gained, and keeps an original that is still needed."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases.layer_space import scatter
from lab.cases.onnx_layers import layer_model, random_array
from support import assert_close, ops, parsed_model, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, check, fix, fixing
from tf2onnx_ctpad.validate import inner_values, tracing, trials

X, W, B = random_array([1, 2, 3, 4]), random_array([2, 2, 3, 3], 1), random_array([2], 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer_model(X.shape, W, B, strides=[2, 2], pads=[0, 0, 1, 1]), "m.onnx")
    wrong_side = layer_model(X.shape, W, B, strides=[2, 2], output_shape=[6, 8])
    wrong_side.producer_name = "tf2onnx"
    onnx.save(wrong_side, "wrong_side.onnx")


@pytest.fixture
def plant(monkeypatch):
    """Make the passes end the model with one more op."""
    rewrite = fixing.rewrite

    def planted(op_type):
        def faulty(model, *arguments):
            outcomes = rewrite(model, *arguments)
            model.proto.graph.node[-1].output[0] = "right"
            model.proto.graph.node.append(onnx.helper.make_node(op_type, ["right"], [model.proto.graph.output[0].name]))
            return outcomes

        monkeypatch.setattr(fixing, "rewrite", faulty)

    return planted


def test_a_right_repair_is_verified_and_its_gain_is_stated(cli, null_libraries):
    result = cli("fix", "m.onnx", "-o", "out.onnx")
    assert result.code == 0 and "Verified against the original" in result.out
    assert "layers off the GPU 1 -> 0" in result.out and "copies" in result.out
    assert "Nothing needed changing" in cli("fix", "out.onnx", "-o", "again.onnx").out


@pytest.mark.parametrize("match", ["tensorflow", "ort-1.12"])
def test_a_change_that_was_asked_for_is_no_finding(match, cli):
    result = cli("fix", "wrong_side.onnx", "-o", "out.onnx", "--match", match)
    assert result.code == 0 and "Verified" in result.out and f"--match {match}" in result.out


@pytest.mark.parametrize("output", ["out.onnx", "m.onnx"])
def test_a_wrong_repair_is_a_finding_and_is_not_written(output, plant, cli):
    plant("Abs")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("fix", "m.onnx", "-o", output)
    assert result.code == 1 and "differs from the original" in result.out
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    with pytest.raises(CtpadError, match="differs from the original"):
        fix("m.onnx")
    assert cli("fix", "m.onnx", "-o", output, "--no-verify").code == 0
    assert onnx.load(output).graph.node[-1].op_type == "Abs"


@pytest.mark.parametrize("command", [["fix"], ["fix", "--check"], ["bench", "--runs", "1"]], ids=" ".join)
def test_a_wrong_side_file_gets_tensorflows_values_and_that_is_said(command, cli):
    result = cli(command[0], "wrong_side.onnx", "-o", "out.onnx", *command[1:])
    assert result.code == 0 and "computes TensorFlow's values" in result.out + result.err
    assert_close(run("out.onnx", X), scatter(X, W, B, (2, 2), (1, 1), (0, 0), (6, 8), 1))


def speech_model():
    """Each token lasts for a random number of frames, and `lengths` masks the tokens, as in VITS."""
    body = """
        count = Shape<start=1>(x) n = Squeeze(count) places = Range(zero, n, one) kept = Less(places, lengths)
        mask = Cast<to=1>(kept) noise = RandomUniformLike<high=4.0>(x) lasting = Mul(noise, mask) frames = Ceil(lasting)
        total = ReduceSum<keepdims=0>(frames) steps = Range(start, total, step) rows = Unsqueeze(steps, axes)
        values = Mul(x, mask) sound = MatMul(rows, values) flat = Transpose(sound) again = Transpose(flat)
        y = Identity(again)"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "start": np.float32(1), "step": np.float32(1)}
    return parsed_model(body, "float[1,T] x, int64[1] lengths", axes=np.int64([1]), **numbers)


def test_a_model_whose_length_is_random_and_comes_from_its_data(plant, cli):
    onnx.save(speech_model(), "speech.onnx")
    result = cli("fix", "speech.onnx", "-o", "out.onnx", "--fold")
    assert result.code == 0 and "Verified" in result.out and "random ops 'noise'" in result.out
    plant("Sqrt")
    assert cli("fix", "speech.onnx", "-o", "out.onnx", "--fold").code == 1


def test_the_search_stops_before_a_size_that_inference_cannot_foresee(monkeypatch):
    """An inner tensor is empty at every size, and another grows with the square of a length that the data gives."""
    body = """
        none = Slice(x, zero, zero, one) flat = Squeeze(x, zero) found = Greater(flat, low) kept = Compress(x, found)
        column = Unsqueeze(kept, one)
        scores = Mul(column, kept) a = ReduceSum(scores) b = ReduceSum(none) c = Add(a, b) d = Identity(c) y = Neg(d)"""
    model = parsed_model(body, "float[1,T] x", zero=np.int64([0]), one=np.int64([1]), low=np.float32(-9))
    run_on = trials._TrialMaker._run

    def bounded(self, feed):
        if feed["x"].size > 8192:
            pytest.fail("the search would now take all of the memory")
        return run_on(self, feed)

    monkeypatch.setattr(trials._TrialMaker, "_run", bounded)
    with warnings.catch_warnings():
        warnings.simplefilter("error", CtpadWarning)
        assert "Identity" not in ops(fix(model, fold=True))


def test_the_first_bad_op_is_found_in_little_memory(monkeypatch):
    monkeypatch.setattr(tracing, "_ELEMENTS_AT_ONCE", 40_000)
    monkeypatch.setattr(tracing, "_ELEMENTS_KEPT", 20_000)
    held, read_values = [], inner_values.read_values

    def recorded(*arguments):
        for values in read_values(*arguments):
            held.append(sum(value.size for value in values.values()))
            yield values

    monkeypatch.setattr(inner_values, "read_values", recorded)
    right = parsed_model("a = Sin(x) b = Tanh(a) c = Exp(b) d = Neg(c) y = Abs(d)", "float[1,2,100,90] x")
    moved = "t = Transpose(x) a = Sin(t) b = Softsign(a) c = Exp(b) d = Neg(c) e = Abs(d) y = Transpose(e)"
    assert check(parsed_model(moved, "float[1,2,100,90] x"), right, before=False).first_divergent_op == "b"
    assert max(held) <= 40_000
    monkeypatch.setattr(tracing, "_SECONDS", -1)
    assert "seconds" in check(parsed_model(moved, "float[1,2,100,90] x"), right, before=False).notes[-1]


def test_an_invalid_repair_does_not_replace_the_file(plant, refused):
    plant("Not")
    before = Path("m.onnx").read_bytes()
    assert "not valid" in refused("fix", "m.onnx", "-o", "m.onnx") and Path("m.onnx").read_bytes() == before
    with pytest.raises(CtpadError, match="not valid"):
        fix("m.onnx")
    assert fix("m.onnx", verify=False).graph.node[-1].op_type == "Not"


def test_without_onnxruntime(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("fix", "m.onnx", "-o", "out.onnx")
    assert result.code == 0 and "not verified: this needs onnxruntime" in result.out
    with pytest.warns(CtpadWarning, match="not verified"):
        fix("m.onnx")


def test_a_wrong_side_file_can_still_be_matched_after_a_repair_in_place(cli):
    Path("wrong_side.original.onnx").write_bytes(b"the user's own")
    Path("wrong_side.onnx").chmod(0o600)
    result = cli("fix", "wrong_side.onnx", "-o", "wrong_side.onnx", "--match", "ort")
    assert Path("wrong_side.original-2.onnx").stat().st_mode == Path("wrong_side.onnx").stat().st_mode == 0o100600
    assert result.code == 0 and "wrong_side.original-2.onnx" in result.out
    assert Path("wrong_side.original.onnx").read_bytes() == b"the user's own"
    matched = fix("wrong_side.original-2.onnx", match="tensorflow")
    assert_close(run(matched, X), scatter(X, W, B, (2, 2), (1, 1), (0, 0), (6, 8), 1))


def test_no_copy_is_kept_where_nothing_is_lost(cli):
    assert cli("fix", "m.onnx", "-o", "m.onnx").code == 0
    assert cli("fix", "wrong_side.onnx", "-o", "wrong_side.onnx", "--match", "tensorflow").code == 0
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "wrong_side.onnx"]
