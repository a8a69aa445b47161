"""TF1's training switches. Expected values come from a session that is fed them."""

import shlex
from pathlib import Path

import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, open_session, ops, run
from tf2onnx_ctpad import convert

v1 = tf.compat.v1
X = random_array([2, 6, 6, 2])


@pytest.fixture(autouse=True)
def tensorflow_1(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def saved(has_defaults, flag="is_training"):
    """Write a checkpoint and a SavedModel with a moving mean and two kinds of dropout. Return the inference result."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 6, 6, 2], "x")
        training, keep = (
            v1.placeholder_with_default(value, (), name) if has_defaults else v1.placeholder(dtype, None, name)
            for name, value, dtype in ((flag, False, tf.bool), ("keep_prob", 1.0, tf.float32))
        )
        mean = v1.Variable([0.5, -1.0], use_resource=False)

        def in_training():
            with tf.control_dependencies([] if has_defaults else [v1.assign_sub(mean, [0.1, 0.1])]):
                return x - tf.reduce_mean(x, [0, 1, 2])

        y = v1.cond(training, in_training, lambda: v1.cond(keep > 0, lambda: x - mean, lambda: x))
        y = tf.nn.conv2d(y, random_array([3, 3, 2, 2]), 1, "SAME")
        y = y / keep * tf.floor(keep + tf.random.uniform(tf.shape(y)))  # This is TF1's own dropout.
        y = tf.identity(v1.nn.dropout(y, rate=1 - keep), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "checkpoint/m")
        switches = {} if has_defaults else {flag: training, "keep_prob": keep}
        v1.saved_model.simple_save(session, "saved", {"image": x, **switches}, {"y": y})
        return session.run(y, {x: X, training: False, keep: 1})


def assert_is_for_inference(expected):
    assert_close(run("m.onnx", X), expected)
    assert len(onnx.load("m.onnx").graph.input) == 1
    assert not {"If", "RandomUniform", "RandomUniformLike"} & set(ops(onnx.load("m.onnx")))


@pytest.mark.parametrize("source", [["checkpoint", "--outputs", "y"], ["saved"]])
def test_the_advised_values_fix_them(cli, refused, source):
    expected = saved(has_defaults=False)
    values = shlex.split(refused("convert", *source).partition(" add ")[2])
    assert values == ["--value", "is_training=false", "--value", "keep_prob=1"]
    assert cli("convert", *source, *values, "-o", "m.onnx", "--check", "--no-before").code == 0
    assert_is_for_inference(expected)
    assert cli("check", "m.onnx", *source, *values, "--no-before").code == 0
    assert "takes bool" in refused("convert", *source, "--value", "is_training=0.5")
    assert "names no input 'training'" in refused("convert", *source, "--value", "training=false")


@pytest.mark.parametrize("source", [["checkpoint", "--outputs", "y"], ["saved"]])
def test_a_default_is_taken(cli, source):
    expected = saved(has_defaults=True, flag="batch_normalization/keras_learning_phase")
    result = cli("convert", *source, "-o", "m.onnx")
    assert "keras_learning_phase=false, keep_prob=1.0" in result.out
    assert "Removing" not in result.err
    assert_is_for_inference(expected)
    assert cli("check", "m.onnx", *source, "--no-before").code == 0


def test_a_switch_that_is_asked_for_stays(cli):
    expected = saved(has_defaults=True)
    assert cli("convert", "checkpoint", "--outputs", "y", "--inputs", "x,keep_prob", "-o", "m.onnx").code == 0
    assert [value.name for value in onnx.load("m.onnx").graph.input] == ["x:0", "keep_prob:0"]
    assert_close(open_session("m.onnx").run(None, {"x:0": X})[0], expected)


def slim(folder, flag, default, updates=True):
    """Write a checkpoint and a frozen graph whose dropout has a misleading name. Return the inference result."""
    with tf.Graph().as_default(), v1.Session() as session:
        x, keep = (
            v1.placeholder(tf.float32, [None, 6, 6, 2], "x"),
            v1.placeholder(tf.float32, (), "dropout_probability"),
        )
        training = v1.placeholder_with_default(True, (), flag) if default else v1.placeholder(tf.bool, (), flag)
        mean = v1.Variable([0.5, -1.0], use_resource=False)

        def in_training():
            with tf.control_dependencies([v1.assign_sub(mean, [0.1, 0.1])] if updates else []):
                return x - tf.reduce_mean(x, [0, 1, 2])

        y = tf.identity(v1.nn.dropout(v1.cond(training, in_training, lambda: x - mean), keep), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, f"{folder}/m")
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
        Path(f"{folder}.pb").write_bytes(frozen.SerializeToString())
        return session.run(y, {x: X, training: False, keep: 1})


@pytest.mark.parametrize("source", ["slim", "slim.pb"])
@pytest.mark.parametrize("flag, default", [("is_training", False), ("is_training", True), ("Placeholder_1", False)])
def test_a_branch_that_updates_variables(cli, refused, source, flag, default):
    expected = slim("slim", flag, default)
    values = shlex.split(refused("convert", source, "--outputs", "y").partition(" add ")[2])
    assert cli("convert", source, "--outputs", "y", *values, "-o", "m.onnx").code == 0
    assert_is_for_inference(expected)


@pytest.mark.parametrize("default", [False, True])
def test_switches_that_stay_on_get_advice(cli, default):
    expected = slim("slim", "is_training", default, updates=False)
    result = cli("convert", "slim", "--outputs", "y", "-o", "m.onnx")
    assert result.code == 0, result
    values = shlex.split(result.out.partition("switches off, add ")[2].splitlines()[0])
    assert "switches off" not in cli("convert", "slim", "--outputs", "y", *values, "-o", "m.onnx").out
    assert_is_for_inference(expected)


def test_an_input_of_a_tf2_model():
    v1.enable_control_flow_v2()
    module = tf.Module()
    specs = [tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([], tf.bool, "noisy"), tf.TensorSpec([], name="gain")]
    module.call = tf.function(lambda x, noisy, gain: tf.cond(noisy, lambda: x + 1, lambda: x * gain), specs)
    tf.saved_model.save(module, "saved")
    model, _ = convert.from_saved_model(Path("saved"), values={"noisy": False, "gain": 3})
    assert_close(run(model, X[0, 0]), X[0, 0] * 3)
