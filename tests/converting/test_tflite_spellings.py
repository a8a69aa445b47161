"""What TFLite spells in its own way. The expected values are those of the function that it was made from."""

import pytest
import tensorflow as tf
import tf2onnx.convert
from tensorflow.lite.tools import flatbuffer_utils

from lab.cases.onnx_layers import random_array
from support import assert_close, run
from tf2onnx_ctpad import CtpadError, convert, register
from tf_support import as_tflite, up


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate, tmp_path):
    def body(x):
        return tf.nn.gelu(up(x), approximate)

    x = random_array([1, 3, 4, 2])
    assert_close(run(convert.from_tflite(as_tflite(body, x.shape, tmp_path))[0], x), body(x))


def test_the_plugin_pins_a_shape(tmp_path):
    path = as_tflite(tf.tanh, [None, None, 2], tmp_path)
    model, _ = tf2onnx.convert.from_tflite(path, extra_opset=[register()], shape_override={"x": [1, 5, 2]})
    assert [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim] == [1, 5, 2]
    for shape in ("abc", [1, 0, 2]):
        with pytest.raises(CtpadError, match="sizes above 0"):
            convert.from_tflite(path, shape_override={"x": shape})


def test_the_bias_of_a_dense_layer_that_flattens_its_input(tmp_path):
    weights, bias, x = random_array([4, 3], 1), random_array([3], 2), random_array([2, 5, 4])

    def body(x):
        return tf.reshape(x, [-1, 4]) @ weights + bias

    path = as_tflite(body, x.shape, tmp_path)
    (dense,) = flatbuffer_utils.read_model(path).subgraphs[0].operators  # There is no Reshape, and no Add.
    assert len(dense.inputs) == 3
    assert_close(run(convert.from_tflite(path)[0], x), body(x))
