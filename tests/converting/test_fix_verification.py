"""Plain `fix` tries what it writes, says what it gained, and keeps an original that is still needed."""

import sys
from pathlib import Path

import onnx
import pytest

from lab.cases.layer_space import scatter
from lab.cases.onnx_layers import layer_model, random_array
from support import assert_close, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, fix
from tf2onnx_ctpad.commands.converting import fixing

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
    run_passes = fixing.run_passes

    def planted(op_type):
        def faulty(model, *arguments):
            outcomes = run_passes(model, *arguments)
            model.graph.node[-1].output[0] = "right"
            model.graph.node.append(onnx.helper.make_node(op_type, ["right"], [model.graph.output[0].name]))
            return outcomes

        monkeypatch.setattr(fixing, "run_passes", faulty)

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


def test_a_wrong_repair_is_a_finding(plant, cli):
    plant("Abs")
    result = cli("fix", "m.onnx", "-o", "out.onnx")
    assert result.code == 1 and "differs from the original" in result.out and Path("out.onnx").exists()
    assert cli("fix", "m.onnx", "-o", "out.onnx", "--no-verify").code == 0
    with pytest.warns(CtpadWarning, match="differs from the original"):
        fix("m.onnx")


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


def test_a_wrong_side_file_can_still_be_matched_after_a_repair_in_place(cli):
    Path("wrong_side.original.onnx").write_bytes(b"the user's own")
    result = cli("fix", "wrong_side.onnx", "-o", "wrong_side.onnx")
    assert result.code == 0 and "wrong_side.original-2.onnx" in result.out
    assert Path("wrong_side.original.onnx").read_bytes() == b"the user's own"
    matched = fix("wrong_side.original-2.onnx", match="tensorflow")
    assert_close(run(matched, X), scatter(X, W, B, (2, 2), (1, 1), (0, 0), (6, 8), 1))


def test_no_copy_is_kept_where_nothing_is_lost(cli):
    assert cli("fix", "m.onnx", "-o", "m.onnx").code == 0
    assert cli("fix", "wrong_side.onnx", "-o", "wrong_side.onnx", "--match", "tensorflow").code == 0
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "wrong_side.onnx"]
