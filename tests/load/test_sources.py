"""The files that people really have, generated here, through `convert` and `check`."""

import base64
import json
import sys
import zipfile

import numpy as np
import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, assert_safe_for_cuda, nodes, ops, run
from tf2onnx_ctpad import check, convert
from tf2onnx_ctpad.cli.demo_networks import seeded

X, W = random_array([2, 3, 4, 2]), random_array([3, 3, 3, 2], 1)
v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decoder(*more, keras=tf.keras, filters=3, **options):
    layer = keras.layers.Conv2DTranspose(filters, 3, padding="same", name="mask", **{"strides": 2} | options)
    return seeded(keras.Sequential([keras.Input(X.shape[1:], name="image"), layer, *more]))


def names(model):
    return [value.name for value in (*model.graph.input, *model.graph.output)]


def assert_converts(cli, expected, *arguments):
    result = cli("convert", *arguments, "-o", "out.onnx", "--check", "--no-before")
    assert result.code == 0, result
    model = onnx.load("out.onnx")
    assert_safe_for_cuda(model)
    assert_close(run(model, X), expected)
    return model


@pytest.mark.parametrize("suffix, name", [(".keras", "mön modèle.KERAS"), (".h5", "M.H5"), (".keras", "no extension")])
def test_keras_3_file_keeps_its_names(cli, tmp_path, suffix, name):
    model = decoder()
    model.save(f"saved{suffix}")
    (tmp_path / f"saved{suffix}").rename(name)
    assert names(assert_converts(cli, model(X), name)) == ["image", "mask"]


def test_keras_2_h5_with_a_custom_loss(cli, refused, monkeypatch):
    keras = pytest.importorskip("tf_keras")
    model = decoder(keras=keras)
    model.compile("adam", lambda truth, guess: guess - truth)
    model.save("old.h5")
    assert names(assert_converts(cli, model(X), "--keras", "old.h5")) == ["image", "mask"]
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    assert 'pip install "tf_keras==' in refused("convert", "old.h5", "-o", "out.onnx")


@pytest.mark.parametrize(
    "signature", [None, [tf.TensorSpec(X.shape, name="pixels")], (tf.TensorSpec(X.shape),)], ids=str
)
def test_keras_3_sequential(signature):
    model = decoder()
    converted, storage = convert.from_keras(model, signature)
    assert names(converted) == [(signature and signature[0].name) or "image", "mask"] and storage is None
    assert_close(run(converted, X), model(X))


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_outputs(as_dict):
    z, a = (tf.keras.Input(X.shape[1:], name=name) for name in "za")
    up = tf.keras.layers.Conv2DTranspose(3, 3, 2, "same", name="y")(z)
    difference = tf.keras.layers.Subtract(name="b")([z, a])
    ends = ({"z": z, "a": a}, {"y": up, "b": difference}) if as_dict else ([z, a], [up, difference])
    model = tf.keras.Model(*ends)
    converted = convert.from_keras(model)[0]
    assert sorted(names(converted)) == ["a", "b", "y", "z"] and check(converted, model, before=False).passed
    del converted.graph.output[[value.name for value in converted.graph.output].index("y")]
    assert_close(run(converted, z=X, a=X * 3), X * -2)


def test_keras_files_that_cannot_load_say_why(refused, cli):
    class Doubler(tf.keras.layers.Layer):
        def call(self, x):
            return x * 2

    decoder().save_weights("m.weights.h5")
    assert "holds only weights" in refused("convert", "m.weights.h5", "-o", "out.onnx")
    for suffix in ("keras", "h5"):
        decoder(Doubler()).save(f"custom.{suffix}")
        assert "custom layer or function 'Doubler'" in refused("convert", f"custom.{suffix}", "-o", "out.onnx")
        model = decoder(tf.keras.layers.Lambda(lambda x: x * 2, output_shape=(6, 8, 3), name="twice"))
        model.save(f"lambda.{suffix}")
        assert "Lambda layer ('twice')" in refused("convert", f"lambda.{suffix}", "-o", "out.onnx")
        assert_converts(cli, model(X), f"lambda.{suffix}", "--trust-model")


@pytest.mark.parametrize("path", ["saved é/", "saved é/saved_model.pb"])
def test_saved_model_is_found(cli, refused, path):
    model = decoder()
    model.export("saved é", verbose=False)
    assert_converts(cli, model(X), path)
    assert "also reads" in refused("convert", path, "-o", "saved é/saved_model.pb")
    assert "is a SavedModel, not a TFLite model" in refused("convert", "--tflite", path)


def test_check_runs_under_xla_what_the_cpu_kernels_refuse_and_shows_stock_failing(cli):
    function = tf.function(
        lambda x: tf.nn.conv2d_transpose(x, W[..., :1, :], [2, 9, 12, 2], 3, "SAME", dilations=[1, 2]),
        input_signature=[tf.TensorSpec(X.shape)],
    )
    report = check(convert.from_function(function, function.input_signature)[0], function)
    assert report.passed and not report.before.passed and report.before.label == "stock tf2onnx"


def test_check_names_the_layer_of_a_folded_model():
    model = seeded(
        decoder(tf.keras.layers.BatchNormalization(), tf.keras.layers.Conv2DTranspose(2, 3, 2, "same", name="late"))
    )
    converted, weights = convert.from_keras(model)[0], model.get_weights()
    weights[-2][0, 0, 0, 0] += 0.02
    model.set_weights(weights)
    report = check(converted, model, before=False)
    assert not report.passed and "late" in report.first_divergent_op


def tf1_checkpoint():
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, X.shape, "x")
        y = tf.identity(tf.nn.conv2d_transpose(x, v1.get_variable("w", initializer=W), [2, 6, 8, 3], 2, "SAME"), "y")
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y * y))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "run/model.ckpt", global_step=7)
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
        return session.run(y, {x: X}), frozen


@pytest.mark.parametrize("path", ["run", "run/model.ckpt-7", "run/model.ckpt-7.meta", "run/model.ckpt-7.index"])
def test_checkpoint_with_stale_shape_hints(cli, tmp_path, path):
    expected, _ = tf1_checkpoint()
    file = tmp_path / "run" / "model.ckpt-7.meta"
    meta = v1.MetaGraphDef.FromString(file.read_bytes())
    stale = next(node for node in meta.graph_def.node if node.name.startswith("gradients") and node.op == "Conv2D")
    stale.attr["_output_shapes"].list.shape[0].dim[1].size = 99
    file.write_bytes(meta.SerializeToString())
    with tf.Graph().as_default(), pytest.raises(ValueError, match="_output_shapes"):
        v1.train.import_meta_graph(str(file))
    assert_converts(cli, expected, path, "--inputs", "x:0", "--outputs", "y")


def test_frozen_graph_lists_likely_names(cli, refused, tmp_path):
    expected, frozen = tf1_checkpoint()
    (tmp_path / "FROZEN.PB").write_bytes(frozen.SerializeToString())
    assert "--inputs x:0 --outputs y:0" in refused("convert", "FROZEN.PB", "-o", "out.onnx")
    assert "y:0" in refused("convert", "run", "-o", "out.onnx")
    assert "no tensor 'z:0'" in refused("convert", "FROZEN.PB", "--inputs", "x:0", "--outputs", "z:0")
    assert_converts(cli, expected, "FROZEN.PB", "--inputs", "x:0[2,3,4,2]", "--outputs", "y:0")
    assert cli("check", "out.onnx", "FROZEN.PB").code == 0  # the names come from the ONNX file
    assert "is already ONNX" in refused("convert", "out.onnx")
    (tmp_path / "cut.pb").write_bytes(frozen.SerializeToString()[:150])
    assert "cut off" in refused("convert", "cut.pb", "--inputs", "x:0", "--outputs", "y:0")


@pytest.mark.parametrize("strategy", ["crop", "grow"])
def test_large_model(cli, strategy):
    model = seeded(decoder(tf.keras.layers.BatchNormalization(), filters=200))
    model.save("m.keras")
    assert cli("convert", "m.keras", "-o", "m.zip", "--large_model", "--strategy", strategy, "--check").code == 0
    with zipfile.ZipFile("m.zip") as archive:
        assert len(archive.namelist()) == 2
        archive.extractall("unpacked")
    converted = onnx.load("unpacked/__MODEL_PROTO.onnx")
    assert_safe_for_cuda(converted)
    assert_close(run(converted, X), model(X))
    assert "Mul" not in ops(converted) and hasattr(np, "product") == (np.__version__ < "2")


def test_tfjs(cli, tmp_path):
    def encoded(text):
        return base64.b64encode(text).decode()

    def constant(name, dtype):
        return {"name": name, "op": "Const", "attr": {"value": {"tensor": {"dtype": dtype}}, "dtype": {"type": dtype}}}

    shape = {"dim": [{"size": str(size)} for size in X.shape]}
    settings = {"T": {"type": "DT_FLOAT"}, "strides": {"list": {"i": list("1221")}}, "padding": {"s": encoded(b"SAME")}}
    graph = [
        {"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": "DT_FLOAT"}, "shape": {"shape": shape}}},
        constant("w", "DT_FLOAT"),
        constant("sizes", "DT_INT32"),
        {"name": "y", "op": "Conv2DBackpropInput", "input": ["sizes", "w", "x"], "attr": settings},
    ]
    weights = [{"name": "w", "shape": W.shape, "dtype": "float32"}, {"name": "sizes", "shape": [4], "dtype": "int32"}]
    manifest = [{"paths": ["group1.bin"], "weights": weights}]
    (tmp_path / "model.json").write_text(json.dumps({"modelTopology": {"node": graph}, "weightsManifest": manifest}))
    (tmp_path / "group1.bin").write_bytes(W.tobytes() + np.int32([2, 6, 8, 3]).tobytes())
    result = cli("convert", "model.json", "-o", "out.onnx")
    assert result.code == 0, result
    assert_safe_for_cuda(onnx.load("out.onnx"))
    assert_close(run("out.onnx", X), tf.nn.conv2d_transpose(X, W, [2, 6, 8, 3], 2, "SAME"))


def test_ops_that_nobody_supports(cli, refused, tmp_path):
    module = tf.Module()
    module.serve = tf.function(lambda x: tf.math.digamma(tf.math.lgamma(x)), input_signature=[tf.TensorSpec([3])])
    tf.saved_model.save(module, "saved", signatures=module.serve)
    message = refused("convert", "saved", "-o", "out.onnx")
    assert "Digamma" in message and "Lgamma" in message and not (tmp_path / "out.onnx").exists()
    result = cli("convert", "saved", "-o", "out.onnx", "--continue_on_error")
    assert result.code == 0 and "will not load" in result.err and "Lgamma" in ops(onnx.load("out.onnx"))
    assert cli("convert", "saved", "-o", "out.onnx", "--custom-ops", "Lgamma,Digamma:mine").code == 0
    assert [node.domain for node in nodes(onnx.load("out.onnx"))] == ["ai.onnx.converters.tensorflow", "mine"]
