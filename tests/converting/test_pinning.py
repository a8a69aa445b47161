"""Pinning an input's shape, in each format and by each of its names."""

import subprocess
import sys

import keras
import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import SHAPE_ARITHMETIC, assert_close, ops, run
from tf2onnx_ctpad import CtpadError, convert
from tf2onnx_ctpad.cli.demo_networks import seeded
from tf_support import agree, converted, keras_of

SHAPE = [1, 6, 4, 2]


@pytest.fixture(scope="module")
def source():
    keras = keras_of(3)
    image = keras.Input([None, None, 2], name="image")
    value = keras.layers.Conv2DTranspose(4, 3, 2, "same")(keras.layers.Conv2D(2, 3, 2, "same")(image))
    return seeded(keras.Model(image, keras.layers.UpSampling2D()(keras.layers.GroupNormalization(2)(value))))


@pytest.fixture(scope="module")
def files(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinning")
    source.save(folder / "m.keras")
    source.export(str(folder / "saved"))
    (folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert())
    return folder


def assert_pinned(model, source):
    assert [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim] == SHAPE
    assert not SHAPE_ARITHMETIC & set(ops(model))
    assert_close(run(model, random_array(SHAPE)), source(random_array(SHAPE), training=False))


@pytest.mark.parametrize("name", ["image", "image:0"])
@pytest.mark.parametrize("file", ["m.keras", "saved", "m.tflite"])
def test_from_the_command_line(file, name, source, files, cli, tmp_path):
    result = cli("convert", files / file, "-o", tmp_path / "m.onnx", "--inputs", f"{name}[1,6,4,2]")
    assert result.code == 0 and "no effect" not in result.err, result
    assert_pinned(onnx.load(tmp_path / "m.onnx"), source)


def test_in_python(source, files):
    pin = {"shape_override": {"image": SHAPE}}
    function = tf.function(lambda x: source(x), input_signature=[tf.TensorSpec(source.input.shape, name="image")])
    assert_pinned(convert.from_keras(source, **pin)[0], source)
    assert_pinned(convert.from_function(function, **pin)[0], source)
    assert_pinned(convert.from_saved_model(files / "saved", **pin)[0], source)
    assert_pinned(convert.from_tflite(files / "m.tflite", **pin)[0], source)


@pytest.mark.parametrize("file", ["m.keras", "saved", "m.tflite"])
def test_a_wrong_name_or_shape_is_refused(file, files, refused, tmp_path):
    command = ["convert", files / file, "-o", tmp_path / "m.onnx", "--inputs"]
    assert "image" in refused(*command, "picture[1,6,4,2]")
    assert "pinned" in refused(*command, "image[1,6,4]")


def test_a_layer_that_can_be_traced_only_at_fixed_sizes():
    keras = keras_of(3)
    source = keras.Sequential([keras.Input([None, None, 2], name="image"), keras.layers.RandomCrop(3, 3)])
    assert_pinned(convert.from_keras(source, shape_override={"image": SHAPE})[0], source)


def test_a_draw_with_a_fixed_seed_converts_once_pinned():
    def body(x):
        return x + keras.random.normal(tf.shape(x), seed=4)

    with pytest.raises(CtpadError, match="Pin the shape"):
        converted(body, [None, 3])
    agree(body, [None, 3], [2, 3], shape_override={"x": [2, 3]})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on memory")
@pytest.mark.sweep
def test_a_huge_shape_is_not_allocated(files, tmp_path):
    """The input alone would take 7 GB. One process converts all three, since TensorFlow is slow to start."""
    program = """
import resource, sys
from tf2onnx_ctpad.cli.main import main
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
for path in sys.argv[1:]:
    print("exit", main(["convert", path, "-o", "m.onnx", "--inputs", "image[1,30000,30000,2]"]))
"""
    paths = [files / name for name in ("m.keras", "saved", "m.tflite")]
    result = subprocess.run([sys.executable, "-c", program, *paths], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.count("exit 0") == result.stdout.count("is too large") == 3, result


def test_what_is_filled_to_a_large_pinned_shape_is_not_stored():
    def body(x):
        return tf.reduce_mean(tf.concat([tf.zeros_like(x), x, tf.fill(tf.shape(x), 2.0)], 0), 0)[::999, ::999]

    model = agree(body, [1, None, None], [1, 4200, 4200], shape_override={"x": [1, 4200, 4200]})
    assert model.ByteSize() < 10_000
