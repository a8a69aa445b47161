"""Everyday decoders equal TensorFlow, and the real CUDA provider (on do-nothing libraries) makes no copy in them."""

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.onnx_layers import random_array
from lab.cases.yardsticks import yardstick
from support import ops, run, sampled
from tf2onnx_ctpad import check, convert, fix
from tf_support import converted


@pytest.mark.parametrize("version", sampled([3, 2], 1), ids=["Keras 3", "Keras 2"])
@pytest.mark.parametrize("name", sampled(DECODERS, 1))
def test_right_and_on_the_gpu(name, version, place):
    source = keras_decoder(name, version)
    single = convert.from_keras(source, opset=17, verify=False)[0]
    half = (
        convert.from_keras(source, verify=False, float16=True, float16_range=(-1, 1))[0]
        if version == 3
        else fix(single, float16=True, float16_range=(-1, 1))
    )
    assert [answer.copies for answer in place(single, half)] == [0, 0]
    for_the_cpu = fix(single, target="cpu", verify=False)  # It lacks the views that keep CUDA's variance defined.
    crops = ops(single).count("ConvTranspose")
    assert len(for_the_cpu.graph.node) + crops <= 1.25 * len(yardstick(name).graph.node)
    assert ops(half).count("Cast") >= 2
    for model in (single, half):
        report = check(model, source, before=False)
        assert report.passed, report.findings()


def test_check_allows_for_tensorflows_drift_on_a_large_image_and_for_no_fault():
    def body(x, scale=1):
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-3) * scale

    x = np.abs(random_array([1, 512, 512, 4])) ** 3 + 0.3
    exact = (x - x.mean((1, 2), np.float64, keepdims=True)) / np.sqrt(x.var((1, 2), np.float64, keepdims=True) + 1e-3)
    model = converted(body, x.shape)
    assert np.abs(run(model, x) - exact).max() < np.abs(body(x) - exact).max()
    source = tf.function(lambda x: body(x), [tf.TensorSpec(x.shape)], autograph=False)
    assert check(model, source, data=x, before=False).passed
    assert not check(converted(lambda x: body(x, 1.01), x.shape), source, data=x, before=False).passed
