"""What `check` learns from the ops of a TensorFlow or TFLite source."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import parsed_model
from tf2onnx_ctpad import check, convert
from tf_support import as_tflite

X = random_array([1, 4, 5, 2])


def logits(x):
    return tf.nn.conv2d(x, random_array([1, 1, 2, 6]), 1, "SAME")


ENDINGS = {
    "class scores, of which the largest along axis 3 wins": lambda x: tf.nn.softmax(logits(x)),
    "class scores, of which the largest along axis 1 wins": lambda x: tf.transpose(
        tf.nn.softmax(logits(x)), [0, 3, 1, 2]
    ),
    "probabilities, each cut at 127.5": lambda x: tf.sigmoid(logits(x)) * 255,
    "probabilities, each cut at 0.5": lambda x: tf.nn.softmax(logits(x)[..., :2])[..., 1],
    "labels": lambda x: tf.cast(tf.argmax(logits(x), -1), tf.uint8),
}


@pytest.mark.parametrize("is_lite", [False, True])
@pytest.mark.parametrize("reading", ENDINGS)
def test_the_reading_comes_from_the_source(reading, is_lite, tmp_path):
    source = tf.function(ENDINGS[reading], input_signature=[tf.TensorSpec(X.shape, name="x")], autograph=False)
    model = convert.from_function(source, verify=False)[0]
    source = as_tflite(ENDINGS[reading], X.shape, tmp_path) if is_lite else source
    report = check(model, source, data=X, minimum={"dice": 0.99}, before=False)
    assert report.passed and any(note.endswith(f"was read as {reading}") for note in report.notes), report.notes


def test_a_keras_model_is_tried_at_other_sizes_if_the_model_takes_them():
    x = keras.Input((8, 8, 1), name="x")
    source = keras.Model(x, keras.layers.GlobalAveragePooling2D()(x))
    body = "s = ReduceSum<keepdims=0>(x, axes) y = Div(s, count)"
    wrong = parsed_model(body, "float[N,H,W,1] x", axes=np.int64([1, 2]), count=np.float32(64))
    assert not check(wrong, source, before=False).passed
    assert check(convert.from_keras(source, any_size=True)[0], source, before=False).passed


def test_a_conversion_records_its_normalisation():
    source = tf.function(logits, input_signature=[tf.TensorSpec(X.shape, name="x")], autograph=False)
    model = convert.from_function(source, normalize="zscore", float16=True)[0]
    assert any('"x": "zscore"' in entry.value for entry in model.metadata_props)
