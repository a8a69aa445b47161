"""Everyday decoders equal TensorFlow, and the real CUDA provider (on do-nothing libraries) makes no copy in them."""

import pytest

from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.yardsticks import yardstick
from support import ops
from tf2onnx_ctpad import check, convert, fix


@pytest.mark.parametrize("version", [3, 2], ids=["Keras 3", "Keras 2"])
@pytest.mark.parametrize("name", DECODERS)
def test_right_and_on_the_gpu(name, version, place):
    source = keras_decoder(name, version)
    single = convert.from_keras(source, opset=17, verify=False)[0]
    half = convert.from_keras(source, verify=False, float16=True)[0] if version == 3 else fix(single, float16=True)
    assert [answer.copies for answer in place(single, half)] == [0, 0]
    assert len(single.graph.node) <= 1.25 * len(yardstick(name).graph.node)
    assert ops(half).count("Cast") >= 2
    for model in (single, half):
        report = check(model, source, before=False)
        assert report.passed, report.findings()
