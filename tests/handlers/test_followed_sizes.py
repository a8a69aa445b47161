"""Sizes are followed through every kind of op, so that no arithmetic on them is left in the model."""

import inspect
from collections import Counter

import keras
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import ops
from tf2onnx_ctpad.shapes.traits import TENSORFLOW_OPS
from tf_support import agree, converted

ANY, SHAPES = [None, None, None, 8], ([1, 4, 6, 8], [2, 3, 5, 8])
ACTIVATIONS = {item.__name__: item for item in vars(keras.activations).values() if inspect.isfunction(item)}
ACTIVATIONS = {name: item for name, item in ACTIVATIONS.items() if name not in ("get", "serialize", "deserialize")}
if "threshold" in ACTIVATIONS:
    ACTIVATIONS["threshold"] = lambda x: keras.activations.threshold(x, 0.2, 1.0)


def conv(x):
    return tf.nn.conv2d(x, random_array([3, 3, x.shape[-1], 8]) / 4, 1, "SAME")


def in_groups(value, sizes):
    channels = value.shape[-1]
    groups = tf.reshape(value, [sizes[0], sizes[1], sizes[2], 2, channels // 2])
    mean, variance = tf.nn.moments(groups, [1, 2, 4], keepdims=True)
    return tf.reshape((groups - mean) * tf.math.rsqrt(variance + 1e-3), [sizes[0], sizes[1], sizes[2], channels])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_hides_no_size(name):
    def body(x):
        value = ACTIVATIONS[name](conv(x))
        return conv(tf.image.resize(value, tf.shape(x)[1:3] * 2, "nearest")), conv(in_groups(value, tf.shape(x)))

    alone = ops(converted(lambda x: ACTIVATIONS[name](conv(x)), ANY, opset=17))
    found = ops(agree(body, ANY, *SHAPES, limit=1e-4, opset=17))
    # Sparsemax sorts along the last axis, and so needs the channels there.
    added = Counter(found) - Counter(alone)
    assert added.pop("Transpose") <= 2 + (name == "sparsemax") and not set(alone) & {"Shape", "Range"}
    assert added == {"Conv": 2, "Resize": 1, "Reshape": 2, "InstanceNormalization": 1, "Shape": 1}


def flatten_and_back(x):
    n = tf.shape(y := conv(x))
    return tf.reshape(tf.nn.softmax(tf.reshape(y, [n[0], -1, 8])), [n[0], n[1], n[2], 8])


def constant_condition(x):
    return conv(tf.cond(tf.equal(tf.constant(1.0), 1.0), lambda: tf.abs(conv(x)), lambda: x))


@pytest.mark.parametrize(
    "body, signature, most",
    [(flatten_and_back, ANY, 9), (constant_condition, ANY, 5), (lambda x: tf.roll(x, [-2, -2], [1, 2]), SHAPES[0], 6)],
    ids=["flatten and back", "constant condition", "roll"],
)
def test_what_is_constant_is_folded(body, signature, most):
    assert len(ops(agree(body, signature, *SHAPES[: 2 if signature is ANY else 1], opset=17))) <= most


def test_the_table_names_only_real_ops():
    others = {name for name in TENSORFLOW_OPS if not name.startswith("TFL_") and not hasattr(tf.raw_ops, name)}
    assert others == {"QuantizeLinear", "DequantizeLinear"}
