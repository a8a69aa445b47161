"""Each recipe takes a person from their own files to a passing gate, by the blocks of docs/recipes.md alone."""

import json
import re
import shlex
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import soundfile
import tensorflow as tf
import tf2onnx
import tifffile
from onnx import numpy_helper
from scipy.ndimage import gaussian_filter

from manual import ROOT, blocks, section, shell
from support import assert_close, ops, run
from tf2onnx_ctpad.cli.demo_networks import seeded, unet

LAYERS = """
import keras


class Gate(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=[shape[-1]])

    def call(self, x):
        return x * keras.ops.sigmoid(self.gain + keras.ops.mean(x, (1, 2), keepdims=True))
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_tensorflow(tmp_path_factory):
    """An environment in which importing TensorFlow fails."""
    folder = tmp_path_factory.mktemp("blockers")
    for name in ("tensorflow", "keras"):
        (folder / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    return {"PYTHONPATH": str(folder)}


def follow(text, **environment):
    """Run the blocks of a recipe in their order, and return what they print."""
    printed = ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        Path("recipe.py").write_text(code)
        for line in code.splitlines() if language == "sh" else ["python recipe.py"]:
            printed += shell(line, ".", **environment)
    return printed


def assert_gate_can_fail(cli, text):
    """The recipe's last check must fail once one of the model's kernels is mirrored."""
    arguments = shlex.split([line for line in text.splitlines() if line.startswith("tf2onnx-ctpad check")][-1])[1:]
    model = onnx.load(arguments[1])
    kernel = next(tensor for tensor in model.graph.initializer if len(tensor.dims) > 2 and tensor.dims[-1] > 1)
    kernel.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(kernel)[..., ::-1], kernel.name))
    onnx.save(model, arguments[1])
    result = cli(*arguments)
    assert result.code == 1 and "fall below" in result.out, result


def cells(shape, seed):
    """Bright blobs on a dark ground, in 16 bits."""
    field = gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 3, axes=(-2, -1))
    return (65535 * (field - field.min()) / np.ptp(field)).astype(np.uint16)


@pytest.fixture
def network():
    """`unet2d.keras` and a folder of images, about half of whose pixels it gives to each class."""
    model, images = unet((64, 64), depth=2), np.stack([cells((64, 64), seed) for seed in range(4)])
    kernel, bias = model.layers[-1].get_weights()
    model.layers[-1].set_weights([kernel, bias - np.median(model(images[..., None] / 65535), (0, 1, 2))])
    model.save("unet2d.keras")
    Path("images").mkdir()
    for number, image in enumerate(images):
        tifffile.imwrite(f"images/{number}.tif", image)
    return model


def test_from_a_keras_file_to_a_mask(network):
    tifffile.imwrite("slide.tif", slide := cells((301, 410), 7))
    assert "can be cut into exact tiles" in follow(section("recipes.md", "From a Keras file to a mask"))
    low, high = np.percentile(slide, [1, 99.8])
    free = unet((None, None), depth=2)
    free.set_weights(network.get_weights())

    def labels(x):
        return np.argmax(free(np.pad(x, [(0, 3), (0, 2)], "reflect")[None, ..., None]), -1)[0, :301, :410]

    assert (tifffile.imread("mask.tif") == labels((slide - low) / (high - low))).mean() > 0.9999  # But for ties.
    zarr = pytest.importorskip("zarr")
    np.save("image.npy", slide[None, ..., None])
    zarr.save("volume.zarr", slide[None])
    follow(section("predict.md", "In Python"))
    assert (zarr.load("mask.zarr")[0] == labels(slide / 65535)).mean() > 0.9999


def test_a_microscopist(cli):
    Path("layers.py").write_text(LAYERS)
    exec(LAYERS, own := {"__name__": "__main__"})
    image = keras.Input((64, 64, 2), name="image")
    skip = own["Gate"]()(keras.layers.Conv2D(8, 3, padding="same")(image - 0.5))
    up = keras.layers.Conv2DTranspose(8, 3, 2, "same", activation="relu")(keras.layers.MaxPool2D()(skip))
    classes = keras.layers.Conv2D(3, 1, activation="softmax")(keras.layers.Concatenate()([up, skip]))
    seeded(keras.Model(image, classes)).save("cells.keras")
    Path("images").mkdir()
    tifffile.imwrite("images/well A1.ome.tif", cells((2, 96, 128), 0), metadata={"axes": "CYX"}, compression="lzw")
    tifffile.imwrite("images/well A2.tif", cells((2, 200, 120), 1), imagej=True, metadata={"axes": "CYX"})

    recipe = section("recipes.md", "A model with your own layer")
    printed = follow(recipe)
    assert "[batch, height, width, 3]" in printed and "a multiple of 2 for the height and width" in printed
    assert "resized" not in printed and "well A1.ome.tif" in Path("cells.html").read_text()
    assert_gate_can_fail(cli, recipe)


def test_a_packages_folder(network):
    """The package is a stand-in with StarDist's interface."""
    for folder in ("stardist", "nuclei"):
        Path(folder).mkdir()
    Path("stardist/models.py").write_text(
        "import keras\nclass StarDist2D:\n    def __init__(self, config, name):\n"
        "        self.keras_model = keras.saving.load_model(f'{name}/../unet2d.keras')"
    )
    recipe = section("recipes.md", "A StarDist or CSBDeep model")
    Path("build.py").write_text(*blocks(recipe, "python"))
    follow(recipe)
    x = np.float32(cells((1, 64, 64, 1), 0) / 65535)
    assert_close(run("nuclei.onnx", x), network(x))


def test_an_audio_engineer(cli):
    noisy = keras.Input((None, 1), name="noisy")
    code = keras.layers.GRU(8, return_sequences=True)(keras.layers.Conv1D(8, 8, 4, "same")(noisy))
    clean = keras.layers.Conv1DTranspose(1, 7, 4, "same", activation="tanh", name="clean")(code)
    model = seeded(keras.Model(noisy, clean))
    model.save("denoiser.keras")
    Path("recordings").mkdir()
    for number, length in ((1, 1000), (2, 701)):
        sound = np.sin(np.arange(length) * number / 9) / 2 + np.random.default_rng(number).normal(0, 0.05, length)
        soundfile.write(f"recordings/take{number}.wav", sound, 16000)

    recipe = section("recipes.md", "Streaming audio")
    follow(recipe)
    whole = soundfile.read("recordings/take1.wav", dtype="float32")[0][None, :, None]
    assert_close(soundfile.read("clean.wav", dtype="float32")[0], np.ravel(model(whole)))
    assert_gate_can_fail(cli, recipe)


def test_the_owner_of_one_onnx_file(cli, network, without_tensorflow):
    signature = [tf.TensorSpec([1, 64, 64, 1], name="image")]
    tf2onnx.convert.from_function(tf.function(network), signature, output_path="model.onnx")
    recipe = section("recipes.md", "Only an ONNX file")
    assert "layers off the GPU 2 -> 0" in follow(recipe, **without_tensorflow)
    assert_gate_can_fail(cli, recipe)


@pytest.mark.sweep
def test_a_gate_in_ci(cli, network, without_tensorflow, null_libraries):
    recipe = section("recipes.md", "A gate in CI")
    once, job = (f"```sh\n{block}```" for block in blocks(recipe, "sh"))
    follow(once)
    follow(job, **without_tensorflow)
    files = json.loads(Path("report.json").read_text())["after"]["files"]
    assert sorted(item["file"] for item in files) == [f"{number}.tif" for number in range(4)]
    assert_gate_can_fail(cli, recipe)


def test_bytes_in_and_labels_out(network, place):
    follow(section("recipes.md", "uint8 images in and labels out"))
    anywhere = unet((None, None), depth=2)
    anywhere.set_weights(network.get_weights())
    for height, width in ((64, 64), (37, 50), (1, 3)):
        image = (cells((1, height, width), 0) >> 8).astype(np.uint8)[..., None]
        scores = anywhere(np.pad(image / 255, [(0, 0), (0, -height % 4), (0, -width % 4), (0, 0)])).numpy()
        labels = run("labeller.onnx", image)
        assert labels.dtype == np.uint8 and np.array_equal(labels, scores[:, :height, :width].argmax(-1))
    model = onnx.load("labeller.onnx")
    assert [dim.dim_param for dim in model.graph.output[0].type.tensor_type.shape.dim] == ["batch", "height", "width"]
    assert place(model)[0].copies == 0


@pytest.mark.sweep
def test_int8_for_tensorrt(cli, network):
    recipe = section("recipes.md", "int8 for TensorRT")
    follow(recipe)
    assert "QuantizeLinear" in ops(onnx.load("int8.onnx"))
    assert_gate_can_fail(cli, recipe)


def test_every_recipe_is_followed():
    titles = re.findall(r"^## (.*)", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE)
    assert [title for title in titles if f'"{title}")' not in Path(__file__).read_text()] == []
