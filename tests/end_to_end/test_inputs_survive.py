"""No output replaces a file of an input, whichever way the work is asked for."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import layer_model, random_array
from tf2onnx_ctpad import CtpadError, check, convert

X = random_array([1, 2, 3, 4])


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def nothing_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ef":
        model = layer_model(X.shape, random_array([2, 2, 3, 3]), pads=[0, 0, 1, 1])
        onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data", size_threshold=0)
    np.save("x.npy", X)
    Path("link").symlink_to("e.data")
    module = tf.Module()
    module.gain = tf.Variable(2.0)
    module.serve = tf.function(lambda x: x * module.gain, input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, "saved", signatures=module.serve)
    Path("model.json").write_text(json.dumps({"modelTopology": {}, "weightsManifest": [{"paths": ["part.bin"]}]}))
    Path("part.bin").write_bytes(b"weights")
    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize(
    "source, victim",
    [
        *(("f.onnx", victim) for victim in ("e.onnx", "e.data", "link", "f.onnx", "f.data", "x.npy")),
        *(("saved", f"saved/{name}") for name in ("saved_model.pb", "variables/variables.index")),
        ("model.json", "part.bin"),
    ],
)
def test_check(source, victim, refused):
    with pytest.raises(CtpadError, match="also reads"):
        check("e.onnx", source, data="x.npy", save_reference=victim)
    for flag in ("--save-reference", "--html", "--json"):
        assert "also reads" in refused("check", "e.onnx", source, "--data", "x.npy", flag, victim)
        assert "also reads" in refused("fix", "e.onnx", source, "-o", "o", "--check", "--data", "x.npy", flag, victim)


def test_a_model_in_memory_whose_weights_are_not():
    with pytest.raises(CtpadError, match="also reads"):
        check(onnx.load("e.onnx", load_external_data=False), "f.onnx", save_reference="e.data")


def test_convert_fix_and_bench(refused):
    with pytest.raises(CtpadError, match="also reads"):
        convert.from_saved_model("saved", output_path="saved/variables/variables.data-00000-of-00001")
    for command in (
        "convert saved -o o --output_frozen_graph o",
        "convert saved -o x.npy --check --data x.npy",
        "convert saved -o o --check --html saved/saved_model.pb",
        "fix e.onnx -o e.data --strategy grow",
        "fix e.onnx f.onnx -o f.data --check",
        "fix e.onnx -o x.npy --check --data x.npy",
        "bench e.onnx -o e.data",
        "bench e.onnx --json e.onnx",
        "bench e.onnx --data x.npy -o x.npy",
    ):
        assert "also reads" in refused(*command.split())


@pytest.mark.parametrize("victim", ["f.onnx", "f.data", "model.json", "saved/saved_model.pb"])
def test_no_report_replaces_a_model_that_is_no_input(victim, refused):
    for command in ("fix e.onnx -o o --check", "check e.onnx e.onnx"):
        for flag in ("--json", "--html", "--save-reference"):
            assert "it is a model" in refused(*command.split(), flag, victim)
    assert "it is a model" in refused("bench", "e.onnx", "--json", victim)
