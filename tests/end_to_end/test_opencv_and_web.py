"""The `cpu` target's files on OpenCV's dnn module, and on onnxruntime-web under Node. Expected values are Keras's."""

import json

import numpy as np
import onnx
import pytest

from lab.cases.layer_space import relative_error
from manual import ROOT, blocks, section, shell

pytestmark = pytest.mark.other_runtimes
IMAGES = ["unet", "fixed_unet", "generator", "upsampling_unet", "cyclegan"]
MAKE = """
import keras, numpy as np, tensorflow as tf, tf2onnx
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad.cli.demo_networks import generator, seeded, unet
from tf2onnx_ctpad.convert import from_keras

layers = keras.layers
memory = layers.GRU(3, return_sequences=True, stateful=True)
recurrent = [keras.Input((4, 2), 1), memory, layers.Conv1DTranspose(1, 3, 2)]
offline = [keras.Input((None, 2)), layers.Conv1D(3, 3, padding="causal"), layers.Conv1D(1, 2, padding="causal")]
for name, model, shape in [
    ("unet", unet((None, None), depth=2), [1, 24, 40, 1]),
    ("fixed_unet", unet((32, 32), depth=2), [1, 32, 32, 1]),
    ("generator", generator(8), [1, 100]),
    *((name, own := keras_decoder(name), [1, 32, 48, own.input_shape[-1]]) for name in ("upsampling_unet", "cyclegan")),
    ("recurrent", seeded(keras.Sequential(recurrent)), [1, 4, 2]),
    ("stream", seeded(keras.Sequential(offline)), [1, 4, 2]),
]:
    from_keras(model, target="cpu", output_path=f"{name}.onnx", stream=4 if name == "stream" else None)
    from_keras(model, target="cpu", strategy="crop", output_path=f"{name}.crop.onnx")
    x = random_array([3, *shape])
    y = np.split(model(np.concatenate(x, 1)).numpy(), 3, 1) if name == "stream" else [model(call) for call in x]
    np.savez(name, x=x, y=y)
    if name == "unet":
        tf2onnx.convert.from_function(tf.function(model), [tf.TensorSpec(model.input_shape)], output_path="stock.onnx")
"""
ON_OPENCV = """
import sys, cv2, numpy as np, onnx, tf2onnx_ctpad
file, name, release = sys.argv[1:]
assert cv2.__version__.startswith(release)
net, state, results = cv2.dnn.readNetFromONNX(file), tf2onnx_ctpad.first_state(file), []
graph = onnx.load(file).graph
for x in np.load(f"{name}.npz")["x"]:
    for key, value in {graph.input[0].name: x, **state}.items():
        net.setInput(value, key)
    y, *following = map(np.copy, net.forward([value.name for value in graph.output]))
    results.append(y)
    state = dict(zip(state, following))
np.save(f"{file}.{release}.npy", results)
"""
ON_NODE = """
import { readFileSync } from "node:fs";
const { file, input, output, shape, calls, steps } = JSON.parse(readFileSync(0));
const run = await open(readFileSync(file));
const results = [];
for (const values of calls) {
  const inputs = { [input]: new ort.Tensor("float32", values, shape) };
  if (steps) inputs["stream.steps"] = new ort.Tensor("int64", [BigInt(steps)], [1]);
  results.push(Array.from((await run(inputs))[output].data));
}
console.log(JSON.stringify(results));
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """This environment has no TensorFlow, so the main one converts."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "make.py").write_text(MAKE)
    shell("python make.py", folder, PATH=str(ROOT / ".venv" / "bin"), PYTHONPATH=str(ROOT / "scripts"))
    (folder / "on_opencv.py").write_text(ON_OPENCV)
    (folder / "on_node.mjs").write_text(
        *(code + ON_NODE for code in blocks(section("serving.md", "In the browser"), "js"))
    )
    (folder / "node_modules").symlink_to(ROOT / "build" / "web" / "node_modules")
    return folder


def assert_close(actual, expected, limit):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < limit


def on_opencv(folder, file, name, release):
    path = str(ROOT / "build" / "opencv4") if release == 4 else ""
    shell(f"python on_opencv.py {file} {name} {release}", folder, PYTHONPATH=path)
    return np.load(folder / f"{file}.{release}.npy")


@pytest.mark.parametrize("name", [*IMAGES, "recurrent"])
def test_opencv_5(folder, name):
    assert_close(on_opencv(folder, f"{name}.onnx", name, 5), np.load(folder / f"{name}.npz")["y"], 1e-4)


@pytest.mark.parametrize("name", IMAGES[:3])
def test_opencv_4_takes_symmetric_pads(folder, name):
    assert_close(on_opencv(folder, f"{name}.crop.onnx", name, 4), np.load(folder / f"{name}.npz")["y"], 1e-4)


@pytest.mark.parametrize(
    "file, name", [("stock", "unet"), ("unet", "unet"), *((f"{name}.crop", name) for name in IMAGES[3:])]
)
def test_what_the_manual_says_that_opencv_4_refuses(folder, file, name):
    with pytest.raises(AssertionError, match=r"cv2\.error"):
        on_opencv(folder, f"{file}.onnx", name, 4)


@pytest.mark.parametrize("name", [*IMAGES, "recurrent", "stream"])
def test_onnxruntime_web(folder, name):
    stored, graph = np.load(folder / f"{name}.npz"), onnx.load(folder / f"{name}.onnx").graph
    job = {"file": f"{name}.onnx", "input": graph.input[0].name, "output": graph.output[0].name}
    job |= {
        "shape": stored["x"].shape[1:],
        "calls": stored["x"].reshape(3, -1).tolist(),
        "steps": 4 * (name == "stream"),
    }
    (folder / f"{name}.json").write_text(json.dumps(job))
    results = json.loads(shell(f"node on_node.mjs < {name}.json", folder))
    assert_close(np.float32(results).reshape(stored["y"].shape), stored["y"], 1e-4)
