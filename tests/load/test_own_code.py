"""`--import` and `--weights`: Keras files whose code or weights are elsewhere. Expected values come from Keras."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest

from lab.cases.onnx_layers import random_array
from support import assert_close, run
from tf2onnx_ctpad.cli.demo_networks import seeded
from tf_support import keras_of

CODE = """
import argparse
import tensorflow as tf
{imports}

argparse.ArgumentParser().parse_args()
print("a script talks")
SLOPE = 0.3


def leaky(x):
    return tf.maximum(x, SLOPE * x)


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=[shape[-1]], initializer="random_normal")

    def call(self, x):
        return x * self.gain


class Whole(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.up = layers.Conv2DTranspose(2, 3, 2, "same")

    def call(self, x):
        return self.up(x)


def network(with_lambda=False):
    image = layers.Input((8, 8, 1), name="image")
    x = layers.Conv2DTranspose(2, 3, 2, "same", activation=leaky)(image)
    return Model(image, Gain()(layers.Lambda(lambda t: leaky(tf.abs(t) - 1))(x) if with_lambda else x))
"""
X = random_array([1, 8, 8, 1])


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Write the user's `own.py`, and return it as it runs under one version of Keras."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def write(version, package="keras"):
        names = {"__name__": "__main__"}
        exec(CODE.format(imports=f"from {keras_of(version).__name__} import Model, layers"), names)
        (tmp_path / "own.py").write_text(CODE.format(imports=f"from {package} import Model, layers"))
        return names

    yield write
    sys.modules.pop("own", None)


def converts(cli, model, *arguments):
    result = cli("convert", *arguments, "-o", "m.onnx")
    assert result.code == 0 and "Verified" in result.out and "a script talks" not in result.out, result
    assert_close(run("m.onnx", X), model(X))


@pytest.mark.parametrize(
    "version, file, package, target",
    [
        (3, "m.keras", "keras", "own.py"),
        (3, "m.h5", "tensorflow.keras", "own"),
        (2, "m.h5", "tensorflow.keras", "own.py"),
        (2, "m.keras", "keras", "own.py"),
    ],
)
def test_layers_and_functions_that_are_not_registered(own, cli, refused, version, file, package, target):
    model = seeded(own(version, package)["network"]())
    model.save(file)
    assert "--import FILE" in refused("convert", file, "-o", "m.onnx")
    converts(cli, model, file, "--import", target)
    assert json.loads(cli("check", "m.onnx", file, "--import", target, "--no-before", "--json").out)["passed"]
    assert importlib.import_module("keras").__name__ == "keras"


@pytest.mark.parametrize("version, file", [(3, "m.keras"), (2, "m.h5"), (2, "m.keras")])
def test_a_lambda_that_calls_the_users_function(own, cli, version, file):
    model = seeded(own(version)["network"](with_lambda=True))
    model.save(file)
    converts(cli, model, file, "--import", "own.py", "--trust-model")


def test_a_subclassed_model(own, cli):
    model = own(3)["Whole"]()
    model(X)
    seeded(model).save("m.keras")
    converts(cli, model, "m.keras", "--import", "own.py")


@pytest.mark.parametrize(
    "version, saved, given",
    [(3, "w.weights.h5", "best.h5"), (2, "w.h5", "best.hdf5"), (2, "w.weights.h5", "w.weights.h5"), (2, "w", "w")],
)
def test_an_architecture_in_json(own, cli, refused, tmp_path, version, saved, given):
    model = seeded(own(version)["network"]())
    (tmp_path / "m.json").write_text(model.to_json(), "utf-8-sig" if version == 2 else "utf-16")
    model.save_weights(saved)
    if given != saved:
        (tmp_path / saved).rename(given)
    assert "--weights" in refused("convert", "m.json", "-o", "m.onnx")
    assert "--weights" in refused("convert", given, "-o", "m.onnx")
    converts(cli, model, "m.json", "--weights", given, "--import", "own.py")


@pytest.mark.parametrize("version, file", [(3, "w.weights.h5"), (2, "w.h5"), (2, "w")])
@pytest.mark.parametrize("stored, described", [(1, 2), (2, 1)])
def test_weights_of_another_network_are_refused(refused, tmp_path, version, file, stored, described):
    keras = keras_of(version)
    networks = {n: keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4) for _ in range(n))]) for n in (1, 2)}
    networks[stored].save_weights(str(tmp_path / file))
    (tmp_path / "m.json").write_text(networks[described].to_json())
    assert "do not fit" in refused("convert", tmp_path / "m.json", "--weights", tmp_path / file)


@pytest.mark.parametrize(
    "version, file, given", [(3, "w.weights.h5", ""), (3, "w.keras", ""), (2, "w.weights.h5", ""), (2, "ck/w", "ck")]
)
def test_weights_that_were_saved_in_training(own, cli, tmp_path, version, file, given):
    keras = keras_of(version)
    layers = [keras.layers.Conv2D(1, 3, padding="same"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers, keras.layers.Activation("sigmoid")])
    model.compile("adam", "mse", metrics=[keras.metrics.AUC()])
    model.train_on_batch(X, np.float32(X > 0))
    (model.save if file.endswith(".keras") else model.save_weights)(file)
    (tmp_path / "m.json").write_text(model.to_json())
    converts(cli, model, "m.json", "--weights", given or file)


def test_code_that_cannot_help(own, refused, tmp_path):
    own(3)["network"]().save("m.keras")
    for code, text in [("1 / 0", "ZeroDivisionError"), ("raise SystemExit", "__main__"), ("", "another --import")]:
        (tmp_path / "own.py").write_text(code)
        assert text in refused("convert", "m.keras", "--import", "own.py")
    assert "no such file" in refused("convert", "m.keras", "--import", "lost.py")
    assert "also reads" in refused("convert", "m.keras", "--import", "own.py", "-o", "own.py")


def test_a_missing_tf_keras_is_reported_before_tensorflow_starts(tmp_path):
    keras_of(3)
    keras = keras_of(2)
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(np.int64(4))]).save(tmp_path / "m.h5")
    script = "import sys; sys.modules['tf_keras'] = None; from tf2onnx_ctpad.cli.main import main\n"
    script += "print(main(['convert', 'm.h5']), 'tensorflow' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "2 False\n" and 'pip install "tf_keras==2.' in result.stderr
