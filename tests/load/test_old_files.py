"""Files from older Pythons and Keras releases, package folders and other backends. Each is made from a new one."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, run
from tf2onnx_ctpad import CtpadError, convert
from tf2onnx_ctpad.cli.demo_networks import seeded
from tf_support import keras_of

X = random_array([1, 8, 8, 1])
# This is `lambda x: x / 255`, as Python 3.7 marshals it.
OLD_CODE = base64.b64encode(
    bytes.fromhex("e3" + "01000000 00000000 01000000 02000000 43000000" + "73 08000000 7c0064011b005300")
    + b")\x02N\xe9\xff\0\0\0\xa9\0)\x01\xda\x01xr\x02\0\0\0r\x02\0\0\0"
    + b"\xfa\x04m.py\xda\x08<lambda>\x04\0\0\0\xf3\0\0\0\0"
).decode()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def network(keras, *first):
    x = image = keras.Input(X.shape[1:])
    for layer in (*first, keras.layers.Conv2D(2, 3), keras.layers.Conv2D(2, 1), keras.layers.Conv2DTranspose(1, 3, 2)):
        x = layer(x)
    return seeded(keras.Model(image, x))


def converts(cli, expected, *arguments):
    result = cli("convert", *arguments, "-o", "m.onnx")
    assert result.code == 0, result
    assert_close(run("m.onnx", X), expected)
    return result


def test_a_lambda_from_an_older_python(cli, refused):
    keras = keras_of(2)
    model = network(keras, keras.layers.Lambda(lambda x: x / 255, name="lambda"))
    model.save("m.h5")
    with h5py.File("m.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["config"]["function"] = [OLD_CODE, None, None]
        file.attrs["model_config"] = json.dumps(config)
    before = Path("m.h5").read_bytes()
    for flags in ([], ["--trust-model"]):
        message = refused("convert", "m.h5", *flags)
        assert "another version of Python" in message
    Path("own.py").write_text(re.search("`(.*)`", message)[1].replace("...", "x / 255"))
    converts(cli, model(X), "m.h5", "--import", "own.py")
    assert Path("m.h5").read_bytes() == before


@pytest.mark.parametrize("version, file", [(2, "m.h5"), (2, "m.keras"), (3, "m.h5"), (3, "m.keras")])
def test_a_replaced_lambda_is_never_run(cli, refused, version, file):
    keras = keras_of(version)
    gain = keras.layers.Lambda(lambda x, k: x * k, lambda shape: shape, arguments={"k": 2.0}, name="gain")
    model = network(keras, gain)
    model.save(file)
    assert "`def gain(x, k): return" in refused("convert", file)
    Path("own.py").write_text("def gain(x, k): return x * k * 3")
    converts(cli, model(X * 3), file, "--import", "own.py")
    Path("other.py").write_text("def unrelated(x): return x")
    assert "--trust-model" in refused("convert", file, "--import", "other.py")


def test_trusted_code_that_calls_a_function_of_its_name_stays(cli):
    keras, names = keras_of(2), {}
    exec(code := "def gain(x, k=1): return x * k", names)
    model = network(keras, keras.layers.Lambda(eval("lambda x: gain(x, 5)", names), name="gain"))
    model.save("m.h5")
    Path("own.py").write_text(code)
    converts(cli, model(X), "m.h5", "--import", "own.py", "--trust-model")


@pytest.mark.parametrize("body", ["gain(x, 5)", "5 * gain(x)", "abs(gain(x, 5))", "abs(gain(x))"])
def test_a_helper_of_the_layers_name_does_not_replace_it(cli, refused, body):
    keras, names = keras_of(2), {}
    exec(code := "def gain(x, k=1): return x * k" if "," in body else "def gain(x): return -x", names)
    model = network(keras, keras.layers.Lambda(eval(f"lambda x: {body}", names), name="gain"))
    model.save("m.h5")
    Path("own.py").write_text(code)
    advised = re.search("`(.*)`", refused("convert", "m.h5", "--import", "own.py"))[1]
    Path("own.py").write_text(f"{code}\n{advised.replace('...', body)}")
    assert "takes the place" in converts(cli, model(X), "m.h5", "--import", "own.py").err


def test_a_lambda_that_is_named_after_its_op(cli):
    keras = keras_of(2)
    model = network(keras, keras.layers.Lambda(lambda x: tf.nn.relu(x), name="relu"))
    model.save("m.h5")
    Path("own.py").write_text("import tensorflow as tf\ndef relu(x): return tf.nn.relu(x)")
    converts(cli, model(X), "m.h5", "--import", "own.py")


def test_two_lambdas_of_one_name(refused):
    keras = keras_of(2)
    inner = keras.Sequential([keras.layers.Lambda(lambda x: x + 1, name="step")])
    network(keras, inner, keras.layers.Lambda(lambda x: x * 2, name="step")).save("m.h5")
    Path("own.py").write_text("def step(x): return x * 2")
    assert "differ in their code" in refused("convert", "m.h5", "--import", "own.py")


def test_the_weights_of_keras_2_13(cli):
    model = network(keras_of(2))
    model.save("new.keras")
    shutil.unpack_archive("new.keras", "parts", "zip")
    with h5py.File("parts/model.weights.h5", "r+") as file:
        if "layers" in file:
            file.move("layers/conv2d_1", "layers/conv2d_2")  # That release counted each layer with weights twice.
            file.move("layers", "_layer_checkpoint_dependencies")
    Path("parts/metadata.json").write_text('{"keras_version": "2.13.1"}')
    Path(shutil.make_archive("m", "zip", "parts")).rename("m.keras")
    converts(cli, model(X), "m.keras")
    Path("m.json").write_text(model.to_json())
    converts(cli, model(X), "m.json", "--weights", "parts/model.weights.h5")


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"class_name": "Model", "config": {"layers": []}, "keras_version": "1.2.2"}', "from Keras 1"),
        ('{"class_name": "Sequential", "config": [{"config": {"W_constraint": null}}]}', "from Keras 1"),
        ('{"class_name": "Model", "config": {', "not valid JSON: Expecting property name"),
        ('{"epochs": 3}', "not a Keras architecture"),
    ],
)
def test_json_that_cannot_load(refused, text, cause):
    Path("m.json").write_text(text)
    assert cause in refused("convert", "m.json")


@pytest.mark.parametrize("version", [2, 3])
def test_the_cause_of_a_rejected_architecture(refused, version):
    keras = keras_of(version)
    model = network(keras, keras.layers.Conv2D(1, 1, name="first"))
    model.save_weights("w.weights.h5")
    Path("m.json").write_text(model.to_json().replace('"filters"', '"sharpness": 1, "filters"', 1))
    message = refused("convert", "m.json", "--weights", "w.weights.h5")
    assert "Conv2D 'first'" in message
    assert "sharpness" in message
    assert "kernel_initializer" not in message


PACKAGE = """
import keras

class StarDist2D:
    def __init__(self, config, name):
        self.keras_model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.Conv2D(2, 3)])
        if name:
            self.keras_model.load_weights(f"{name}/best.weights.h5")
"""


def test_a_packages_folder(cli, refused):
    """The package is a stand-in with StarDist's interface."""
    for folder in ("stardist", "nuclei"):
        Path(folder).mkdir()
    Path("stardist/models.py").write_text(PACKAGE)
    exec(PACKAGE, names := {})
    model = seeded(names["StarDist2D"](None, None).keras_model)
    model.save_weights("nuclei/best.weights.h5")
    Path("nuclei/config.json").write_text('{"n_dim": 2, "n_rays": 32}')
    Path("build.py").write_text(re.search("`(.*)`", refused("convert", "nuclei"))[1])
    converts(cli, model(X), "nuclei", "--import", "build.py")
    assert cli("check", "m.onnx", "nuclei", "--import", "build.py", "--no-before").code == 0
    Path("bare.py").write_text(f"{PACKAGE}\ndef build_model(): return StarDist2D(None, None).keras_model")
    converts(cli, model(X), "nuclei/best.weights.h5", "--import", "bare.py")
    assert "--weights" in refused("convert", "nuclei", "--import", "bare.py")  # Its weights would be random.
    Path("idle.py").write_text(f"{PACKAGE}\ndef build_model(folder): return StarDist2D(None, None).keras_model")
    assert "other weights at each call" in refused("convert", "nuclei", "--import", "idle.py")
    for part in ("best.weights.h5", "config.json"):
        assert "Give its whole folder" in refused("convert", f"nuclei/{part}")


def test_a_package_whose_folder_is_the_current_one(refused):
    Path("config.json").write_text('{"n_dim": 2, "n_rays": 32}')
    for path in ("config.json", "."):
        assert "is a StarDist folder" in refused("convert", path)


def test_a_layer_imports_its_neighbour_when_it_is_called(cli):
    keras = keras_of(3)
    code = "class Triple(keras.layers.Layer):\n    def call(self, x):\n        {}; return x * FACTOR"
    exec(code.format("FACTOR = 3"), names := {"keras": keras})
    model = network(keras, names["Triple"]())
    model.save("m.keras")
    Path("code").mkdir()
    Path("code/neighbour_of_triple.py").write_text("FACTOR = 3")
    Path("code/own.py").write_text("import keras\n" + code.format("from neighbour_of_triple import FACTOR"))
    converts(cli, model(X), "m.keras", "--import", "code/own.py")


def test_spare_weights_of_a_layer_that_is_named_like_a_metric(refused):
    keras = keras_of(3)
    network(keras, type("SymmetricConv", (keras.layers.Conv2D,), {})(1, 1)).save_weights("w.weights.h5")
    Path("m.json").write_text(network(keras).to_json())
    assert "do not fit" in refused("convert", "m.json", "--weights", "w.weights.h5")


def test_another_backend(monkeypatch):
    keras = keras_of(3)
    (model := network(keras)).save("m.keras")
    expected = model(X)
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(CtpadError, match="its jax backend") as caught:
        convert.from_keras(model)
    words = str(caught.value).partition("tf2onnx-ctpad ")[2].replace("model.keras", "m.keras").split()
    subprocess.run(
        [sys.executable, "-m", "tf2onnx_ctpad", *words], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True
    )
    assert_close(run("model.onnx", X), expected)
