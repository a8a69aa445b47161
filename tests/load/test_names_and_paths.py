"""Finding a model's inputs, tags and files from the little that a user gives."""

import shlex

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, open_session, run
from tf2onnx_ctpad.cli.demo_networks import seeded
from tf_support import keras_of

v1 = tf.compat.v1
X, W = random_array([2, 4]), random_array([4, 3], 1)


@pytest.fixture(autouse=True)
def in_a_folder_that_looks_like_a_pattern(tmp_path, monkeypatch):
    (tmp_path / "run[1]").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("has_default, name", [(False, "IteratorGetNext:1"), (True, "image:0")])
def test_a_training_graph_behind_an_iterator(cli, refused, has_default, name):
    with tf.Graph().as_default(), v1.Session() as session:
        labels, x = v1.data.make_one_shot_iterator(v1.data.Dataset.from_tensor_slices((X @ W, X)).batch(1)).get_next()
        x = v1.placeholder_with_default(x, [None, 4], "image") if has_default else x
        y = tf.identity(x @ v1.get_variable("w", initializer=W), "prediction")
        tf.subtract(y, labels, "error")
        v1.train.AdamOptimizer().minimize(tf.reduce_mean((y - labels) ** 2, name="loss"))
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver().save(session, "model.ckpt", global_step=7, write_state=False)
    for file in tf.io.gfile.glob(f"{prefix}.*"):
        tf.io.gfile.rename(file, f"run[1]/{file}")
    arguments = ("convert", f"run[1]/{prefix}", "-o", "m.onnx")
    advice = shlex.split(refused(*arguments).rpartition(": ")[2])
    for flags in (advice, ["--outputs", "prediction"]):
        assert "Verified" in cli(*arguments, *flags).out
        assert_close(run("m.onnx", **{name: X}), X @ W)
    assert cli("check", "m.onnx", f"run[1]/{prefix}", "--no-before").code == 0


@pytest.mark.parametrize("tag_sets", [[["train", "gpu"]], [["train", "gpu"], ["eval"]]])
def test_a_saved_model_with_its_own_tags_and_one_key_on_both_sides(cli, refused, tag_sets):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        signature = v1.saved_model.predict_signature_def(
            {"audio": x}, {"audio": x @ v1.get_variable("w", initializer=W)}
        )
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder("saved")
        builder.add_meta_graph_and_variables(session, tag_sets[0], {"predict": signature})
        for tags in tag_sets[1:]:
            builder.add_meta_graph(tags, {"predict": signature})
        builder.save()
    tf.io.gfile.rename("saved", "run[1]/saved")
    arguments = ["convert", "run[1]/saved", "-o", "m.onnx"]
    if len(tag_sets) > 1:
        assert "--tag gpu,train or --tag eval" in refused(*arguments)
        arguments += ["--tag", "gpu,train"]
    assert "Verified" in cli(*arguments).out
    assert_close(open_session("m.onnx").run(["audio_output"], {"audio": X})[0], X @ W)


def test_names_with_spaces_and_accents(cli, refused, tmp_path):
    keras = keras_of(3)
    image = keras.Input((4, 4, 1), name="mon image")
    up = keras.layers.Conv2DTranspose(2, 3, 2, "same", name="couche élevée")
    model = seeded(keras.Model(image, up(image), name="_My Model"))
    model.save("m.keras")
    assert "Verified" in cli("convert", "m.keras", "-o", "m.onnx").out
    x = np.ones((1, 4, 4, 1), np.float32)
    assert_close(open_session("m.onnx").run(["couche élevée"], {"mon image": x})[0], model(x))
    assert "is a folder" in refused("convert", "m.keras", "-o", "newdir/")
    assert "is a folder" in refused("fix", "m.onnx", "-o", "newdir/") and not (tmp_path / "newdir").exists()
