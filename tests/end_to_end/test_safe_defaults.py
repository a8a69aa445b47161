"""What our command and the plugin's do by default, where stock tf2onnx would guess, leak or overwrite."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf

from support import run
from tf2onnx_ctpad import CtpadError, check, convert
from tf_support import keras_of

ONES = np.ones([1, 4], np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, **gains):
    spec = tf.TensorSpec([1, 4], name="x")
    functions = {
        name: tf.function(lambda x, gain=gain: {"y": tf.tanh(x) * gain}, autograph=False)
        for name, gain in gains.items()
    }
    tf.saved_model.save(
        tf.Module(), str(path), {name: item.get_concrete_function(spec) for name, item in functions.items()}
    )
    return str(path)


def plugin(*arguments, before=""):
    """Run the stock command. `before` is code that runs first, once the plugin is in place."""
    code = f"import runpy, tf2onnx.tfonnx\n{before}\nrunpy.run_module('tf2onnx.convert', run_name='__main__')"
    command = [sys.executable, "-c", code, *arguments, "--output", "m.onnx", "--extra", "ctpad:1"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_signature_is_serving_default_or_the_only_one():
    for gains in ({"encode": 2.0, "serving_default": 1.0, "zoom": 3.0}, {"predict": 1.0}):
        model = convert.from_saved_model(save("model", **gains))[0]
        np.testing.assert_allclose(run(model, ONES), np.tanh(ONES), 1e-6)
        assert check(model, "model", before=False).passed
    with pytest.raises(CtpadError, match=r"decode, encode\. Choose one with --signature_def"):
        convert.from_saved_model(save("model", encode=2.0, decode=3.0))
    np.testing.assert_allclose(
        run(convert.from_saved_model("model", signature_def="encode")[0], ONES), 2 * np.tanh(ONES), 1e-6
    )


def test_the_file_holds_only_the_sources_name(cli):
    source = save(Path("private_account", "unet").absolute(), serving_default=1.0)
    lite = Path("private_account", "unet.tflite").absolute()
    lite.write_bytes(tf.lite.TFLiteConverter.from_saved_model(source).convert())
    for path in (source, f"{source}/saved_model.pb", lite):
        assert cli("convert", path, "-o", "m.onnx").code == 0
        assert b"private_account" not in Path("m.onnx").read_bytes() and b"unet" in Path("m.onnx").read_bytes()


def test_the_plugins_command_chooses_verifies_and_leaks_nothing():
    source = save(Path("private_account", "unet").absolute(), encode=2.0, serving_default=1.0)
    process = plugin("--saved-model", source)
    assert process.returncode == 0 and "Verified against TensorFlow" in process.stderr, process.stderr
    np.testing.assert_allclose(run("m.onnx", ONES), np.tanh(ONES), 1e-6)
    good = Path("m.onnx").read_bytes()
    assert b"private_account" not in good

    fault = "from tf2onnx import handler\n"
    fault += "handler.tf_op.get_opsets()[''][15]['Tanh'] = (lambda ctx, node, **_: setattr(node, 'type', 'Sin'), {})"
    process = plugin("--saved-model", source, before=fault)
    assert process.returncode == 1 and "differs from TensorFlow" in process.stderr, process.stderr
    assert "Traceback" not in process.stderr and Path("m.onnx").read_bytes() == good


@pytest.mark.parametrize("part", ["mask", "output_shape"])
def test_any_stored_code_of_a_keras_2_lambda_needs_trust(part, refused):
    keras = keras_of(2)
    keras.Sequential(
        [
            keras.Input([4]),
            keras.layers.Lambda(lambda x: x, **{part: lambda *args: args[0] if len(args) == 1 else None}),
        ]
    ).save("m.h5")
    with h5py.File("m.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["config"].update(function="same", function_type="function")
        file.attrs["model_config"] = json.dumps(config)
    Path("own.py").write_text("def same(x):\n    return x\n")
    assert "--trust-model" in refused("convert", "m.h5", "--import", "own.py")
