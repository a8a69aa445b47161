"""Each test takes a message's advice as it is printed, and follows it."""

import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import random_array
from support import assert_close, ops, parsed_model, run

W = random_array([2, 2, 3, 3])
# A size that is computed in each run, and a pair of Transposes, as stock's dynamic models have them.
WASTEFUL = (
    "a = Transpose<perm=[0,2,3,1]>(x) r = Relu(a) b = Transpose<perm=[0,3,1,2]>(r) s = Shape(b) c = Reshape(b, s) "
    "y = ConvTranspose<strides=[2,2]>(c, w)"
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pasted(cli, text):
    """Run the last commands in `text`."""
    line = re.findall(r": ((?:tf2onnx-ctpad|python) .*)", text)[-1]
    for program, *words in map(shlex.split, line.split(" && ")):
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        else:
            result = cli(*words)
            assert result.code == 0, result
    return result


@pytest.mark.parametrize("command", ["audit", "fix -o fixed.onnx", "bench --runs 1"])
def test_what_fold_would_gain(cli, command):
    onnx.save(parsed_model(WASTEFUL, w=W), "my model.onnx")
    out = cli(*command.split(), "my model.onnx").out
    assert "--fold would take it from 6 nodes to 2" in out
    assert "Nothing to fix" not in out
    assert "--fold would" not in pasted(cli, out).out
    if "bench" not in command:
        assert ops(onnx.load("fixed.onnx")) == ["Relu", "ConvTranspose"]


def test_bench_lists_a_file_once(cli):
    onnx.save(parsed_model("y = Conv(x, w)", w=W), "m.onnx")
    (row,) = [line for line in cli("bench", "m.onnx", "--runs", 1).out.splitlines() if " ms " in line]
    assert "also the file of crop, grow" in row


def test_a_pytorch_export_is_pinned_without_a_source(cli, null_libraries):
    model = parsed_model("s = Size(x) f = Cast<to=1>(s) c = Conv(x, w) y = Div(c, f)", w=W)
    model.producer_name = "pytorch"
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["N", 2, "h", "w"]))
    onnx.save(model, "m.onnx")
    out = cli("audit", "m.onnx").out
    assert "convert" not in out
    pasted(cli, re.search(r".*pinned.*", out)[0])
    assert "between host and GPU: none" in cli("audit", "fixed.onnx").out
    assert_close(run("fixed.onnx", random_array([1, 2, 256, 256])), run(model, random_array([1, 2, 256, 256])))


@pytest.mark.parametrize("producer, advice", [("pytorch", "export it again at opset 17"), ("tf2onnx", "--opset 17")])
def test_only_a_tensorflow_model_is_converted_again(cli, producer, advice):
    model = parsed_model("y = Conv(x, w)", opset=22, w=W)
    model.producer_name = producer
    onnx.save(model, "m.onnx")
    assert advice in cli("audit", "m.onnx", "--quick").out


def test_the_wrong_command_names_the_right_one(cli, refused):
    onnx.save(parsed_model("y = Conv(x, w)", w=W), "my model.onnx")
    pasted(cli, refused("convert", "my model.onnx"))
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("m/data.pkl", "")
    for command in ("convert", "audit"):
        assert "torch.onnx.export" in refused(command, "m.pt")


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [0, 0, 1, 1]], ids=["unchanged", "repaired"])
def test_a_file_that_cannot_run_at_its_own_size(cli, refused, pads):
    body = f"u = ConvTranspose<strides=[2,2], pads={pads}>(x, w) y = Concat<axis=1>(u, x)"
    onnx.save(parsed_model(body, "float[1,2,4,4] x", w=W), "m.onnx")
    assert "cannot run at its own fixed size" in refused("fix", "m.onnx", "-o", "fixed.onnx")
    assert not Path("fixed.onnx").exists()


@pytest.mark.parametrize("shape", [[1, 9, 1], [1, 9, 9, 1], [1, 5, 5, 5, 2]])
def test_the_shape_for_an_input_of_unknown_rank(cli, refused, shape):
    import tensorflow as tf

    filters = random_array([*[3] * (len(shape) - 2), shape[-1], 2])
    convolve = {3: tf.nn.conv1d, 4: tf.nn.conv2d, 5: tf.nn.conv3d}[len(shape)]

    def body(x):
        return convolve(x / 2, filters, [1] * len(shape), "SAME")

    with tf.Graph().as_default() as graph:
        tf.identity(body(tf.compat.v1.placeholder(tf.float32, None, "x")), "y")
    Path("m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    words = ("convert", "m.pb", "--outputs", "y", "-o", "m.onnx")
    assert cli(*words, *shlex.split(refused(*words).partition("as in ")[2])).code == 0
    assert_close(run("m.onnx", random_array(shape)), body(random_array(shape)))


def test_check_is_not_advised_for_a_flex_op_that_cannot_run(cli):
    import tensorflow as tf

    function = tf.function(lambda x: tf.math.erf(x)).get_concrete_function(tf.TensorSpec([1, 4]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    Path("m.tflite").write_bytes(converter.convert())
    out = cli("convert", "m.tflite", "-o", "m.onnx").out
    assert "Verified" in out or "has no FlexErf" in out
    assert "`check`" not in out
    assert_close(run("m.onnx", np.ones([1, 4], np.float32)), tf.math.erf(np.ones([1, 4], np.float32)))
