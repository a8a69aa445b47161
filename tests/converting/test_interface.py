"""What `convert` says of a model's inputs and outputs. Each claim is held against runs of the model."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import open_session, parsed_model, run
from tf2onnx_ctpad import convert
from tf2onnx_ctpad.cli.demo_networks import unet
from tf2onnx_ctpad.cli.interface import sizes_sentence
from tf_support import converted, up

IMAGE = [None, None, None, 2]


def declared(model):
    values = (*model.graph.input, *model.graph.output)
    return [[dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values]


def down(x, strides=2, padding="VALID"):
    return tf.nn.max_pool(x, strides, strides, padding)


@pytest.mark.parametrize(
    "body, signature, expected",
    [
        (up, IMAGE, [["batch", "height", "width", 2], ["batch", "height_x2", "width_x2", 2]]),
        (lambda x: up(up(x)), [1, None, 3], [[1, "length", 3], [1, "length_x4", 2]]),
        (
            lambda x: up(tf.transpose(x, [0, 2, 1])),
            [None, 3, None],
            [["batch", 3, "length"], ["batch", "length_x2", 2]],
        ),
        (lambda x: up(x[None])[0], [None, None, 2], [["height", "width", 2], ["height_x2", "width_x2", 2]]),
        (lambda x: tf.image.resize(x, [5, 7]), IMAGE, [["batch", "height", "width", 2], ["batch", 5, 7, 2]]),
    ],
)
def test_axes_get_names(body, signature, expected):
    assert declared(converted(body, signature)) == expected


def test_a_name_is_shared_only_where_sizes_must_be_equal():
    def names(body):
        specs = [tf.TensorSpec([None, None, 2], name=name) for name in "ab"]
        return declared(convert.from_function(tf.function(body), specs, verify=False)[0])

    assert names(lambda a, b: tf.concat([a, b], 2)) == [["batch", "length", 2]] * 2 + [["batch", "length", 4]]
    first, second, total = names(lambda a, b: a + b)  # Either may be broadcast.
    assert len({*first[:2], *second[:2], *total[:2]}) == 6
    assert declared(converted(lambda x: up(tf.concat([up(down(x)), x], 3)), IMAGE))[1][1] == "height_x2"
    image, result = declared(converted(lambda x: up(down(x)), IMAGE))  # An odd size comes out one shorter.
    assert result[0] == image[0] and not {*result[1:3]} & {*image}


@pytest.mark.parametrize(
    "body, multiples",
    [
        (lambda x: tf.concat([up(up(down(down(x)))), x], 3), (4, 4)),
        (lambda x: tf.repeat(tf.repeat(down(x, [3, 2]), 3, 1), 2, 2) + x, (3, 2)),
        (lambda x: tf.concat([up(down(y := tf.concat([up(down(x)), x], 3))), y], 3), (2, 2)),
        (lambda x: tf.nn.space_to_depth(down(x, [1, 1]), 2), (2, 2)),
        (lambda x: tf.concat([tf.image.resize(down(x), tf.shape(x)[1:3]), x], 3), (1, 1)),
    ],
)
def test_the_size_multiple(body, multiples):
    model = converted(body, IMAGE)
    height, width = multiples
    expected = f"a multiple of {height} for the height"
    expected += " and width" if height == width else f", and a multiple of {width} for the width"
    assert sizes_sentence(model) == ("It needs no size multiple." if height == 1 else f"It needs {expected}.")
    for size in range(4, 14):
        if size % height:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                run(model, np.zeros((1, size, 12, 2), np.float32))
        else:
            assert open_session(model).run(None, {"x": np.zeros((1, size, 12, 2), np.float32)})[0].size


@pytest.mark.parametrize(
    "body, multiple",
    [
        (lambda x: tf.concat(tf.split(x, 4, 1)[::-1], 1), 4),
        (lambda x: tf.matmul(x, tf.repeat(down(x, [2, 1]), 2, 1), transpose_a=True), 2),
        (lambda x: tf.einsum("bhwc,bhvc->bwv", x, tf.repeat(down(x, [2, 1]), 2, 1)), 2),
    ],
)
def test_splits_and_products_need_a_multiple_too(body, multiple):
    assert sizes_sentence(converted(body, IMAGE)) == f"It needs a multiple of {multiple} for the height."


def test_what_is_not_a_need_or_not_proved_is_said_so():
    sentence = sizes_sentence(converted(lambda x: up(down(x, padding="SAME")), IMAGE))
    assert sentence.startswith("It needs no size multiple. Its output has the input's size with a multiple of 2")
    assert "only certain sizes" in sizes_sentence(converted(lambda x: x + random_array([1, 8, 8, 2]), IMAGE))


def test_the_command(cli, tmp_path, null_libraries):
    unet((None, None), width=2, depth=2).save(tmp_path / "m.keras")
    out = cli("convert", tmp_path / "m.keras", "-o", tmp_path / "m.onnx", "--no-verify").out
    assert out.count("[batch, height, width, ") == 2 and "a multiple of 4 for the height and width" in out
    assert "in the CUDA provider's placement: none." in out


def test_only_changed_layers_are_listed(cli, tmp_path):
    body = "even = ConvTranspose<strides=[2,2]>(x, w) y = ConvTranspose<strides=[2,2], pads=[0,0,1,1]>(even, w)"
    model = parsed_model(body, w=random_array([2, 2, 2, 2]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "m.onnx")
    arguments = ("fix", tmp_path / "m.onnx", "-o", tmp_path / "n.onnx")
    out = cli(*arguments).out
    assert "one Slice" in out and "even" not in out and "1 transposed convolution(s) needed no change" in out
    assert "even" in cli(*arguments, "-v").out
