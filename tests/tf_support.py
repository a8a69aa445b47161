"""Helpers for the tests that convert. Expected values come from TensorFlow."""

import importlib

import onnx
import pytest
import tensorflow as tf
import tf2onnx.convert

import tf2onnx_ctpad
from lab.cases.onnx_layers import random_array
from support import assert_close, open_session
from tf2onnx_ctpad.cli.demo_networks import seeded


def keras_of(version):
    if (version == 2) == (int(tf.__version__.split(".")[1]) < 16):
        return importlib.import_module("keras")
    return pytest.importorskip("tf_keras") if version == 2 else pytest.skip("this TensorFlow has no Keras 3")


def up(x, channels=2):
    """A transposed convolution to twice the size, in any rank."""
    sizes = [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]
    weights = random_array([*[3] * (len(sizes) - 2), channels, x.shape[-1]], 1)
    return tf.nn.conv_transpose(x, weights, [sizes[0], *(2 * size for size in sizes[1:-1]), channels], 2, "SAME")


def stacked(keras, shape, *layers):
    value = image = keras.Input(shape[1:])
    for layer in layers:
        value = layer(value)
    model = seeded(keras.Model(image, value))
    return lambda x: model(x, training=False)


def converted(body, signature, plugin=False, **options):
    function, specs = tf.function(lambda x: body(x), autograph=False), [tf.TensorSpec(signature, name="x")]
    if plugin:
        model, _ = tf2onnx.convert.from_function(function, specs, extra_opset=[tf2onnx_ctpad.register()], **options)
    else:
        model, _ = tf2onnx_ctpad.convert.from_function(function, specs, verify=False, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def agree(body, signature, *shapes, limit=2e-5, offset=0, **options):
    """Convert `body`, and compare at each of `shapes`."""
    model = converted(body, signature, **options)
    session = open_session(model)
    for shape in shapes or [signature]:
        x = random_array(shape) + offset
        for actual, expected in zip(session.run(None, {"x": x}), tf.nest.flatten(body(tf.constant(x))), strict=True):
            assert actual.dtype == expected.numpy().dtype
            assert_close(actual, expected, limit)
    return model


def as_tflite(body, signature, folder):
    function = tf.function(lambda x: body(x), autograph=False).get_concrete_function(tf.TensorSpec(signature, name="x"))
    (folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
    return str(folder / "m.tflite")
