"""Layers in the graphs that really surround them. Expected values come from TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import tf2onnx.convert

import tf2onnx_ctpad
from lab.cases.onnx_layers import random_array
from support import SHAPE_ARITHMETIC, assert_close, assert_safe_for_cuda, attributes, nodes, open_session, ops, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, LayerError, convert
from tf2onnx_ctpad.cli.demo_networks import generator, seeded, unet

W = random_array([3, 3, 2, 2], 1)
ANY = [None, None, None, 2]
L = tf.keras.layers


def up(x, w=W, **options):
    n = tf.shape(x)
    return tf.nn.conv2d_transpose(x, w, [n[0], n[1] * 2, n[2] * 2, w.shape[2]], 2, "SAME", name="up", **options)


def agree(body, signature, *shapes, xla=False, limit=None, **options):
    function = tf.function(body, autograph=False, jit_compile=xla)
    model, _ = convert.from_function(
        tf.function(body, autograph=False), [tf.TensorSpec(signature, name="x")], **options
    )
    assert_safe_for_cuda(model)
    session = open_session(model)
    for shape in shapes or [signature]:
        x = random_array(shape)
        for actual, expected in zip(session.run(None, {"x": x}), tf.nest.flatten(function(x)), strict=True):
            assert_close(actual, expected, limit)
    return model


def stack(shape, *layers, keras=tf.keras):
    return seeded(keras.Sequential([keras.Input(shape[1:]), *layers]))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kernel, stride, padding", [(3, 2, "same"), (2, 4, "same"), (4, 3, "valid"), (1, 2, "valid")])
def test_keras_layer_of_any_size_is_one_node_and_at_most_one_slice(rank, kernel, stride, padding):
    shape = [None] * (rank + 1) + [2]
    layer = getattr(L, f"Conv{rank}DTranspose")(3, kernel, stride, padding)
    model = agree(stack(shape, layer, L.BatchNormalization()), shape, [1, *[3] * rank, 2], [2, *[1] * rank, 2])
    assert ops(model) == ["Transpose", "ConvTranspose", *["Slice"] * (kernel == 3), "Transpose"]
    assert len(attributes(model.graph.node[1])["strides"]) == rank


@pytest.mark.parametrize("padding, extra", [("same", 0), ("same", 1), ("valid", 1)])
def test_keras_output_padding(padding, extra):
    agree(stack(ANY, L.Conv2DTranspose(3, 3, 2, padding, output_padding=extra)), ANY, [1, 3, 4, 2])


@pytest.mark.parametrize("shape", [[1, 4, 5, 2], ANY])
@pytest.mark.parametrize("kernel, padding", [(3, "same"), (2, "same"), (3, "valid")])
def test_keras_2_dilation_becomes_one_dilated_layer(shape, kernel, padding):
    keras = tf.keras if tf.__version__.startswith("2.15") else pytest.importorskip("tf_keras")
    layer = keras.layers.Conv2DTranspose(3, kernel, 1, padding, dilation_rate=3)
    model = agree(stack(shape, layer, keras=keras), shape, [1, 4, 5, 2])
    assert set(ops(model)) <= {"Transpose", "ConvTranspose", "Slice"}


@pytest.mark.parametrize("shape", [[1, 6, 7, 2], ANY])
def test_gradient_graph(shape):
    def gradient(x):
        return tf.gradients(tf.square(tf.nn.conv2d(x, W, 2, "SAME")), x)[0]

    agree(gradient, shape, [1, 6, 7, 2], *([[2, 5, 4, 2]] if shape == ANY else []))


def test_size_from_another_tensor_is_not_assumed_to_be_twice_the_input():
    agree(lambda x: tf.nn.conv2d_transpose(x[:, ::2, ::2], W, tf.shape(x), 2, "SAME"), ANY, [1, 6, 8, 2], [1, 5, 7, 2])


def test_swapped_axes_in_the_size_arithmetic_are_not_taken_for_a_proof():
    def swapped(x):
        n = tf.shape(x)
        return tf.nn.conv2d_transpose(x, W, [n[0], n[2] * 2, n[1] * 2 - 1, 2], 2, "SAME")

    assert "Shape" in ops(agree(swapped, ANY, [1, 3, 3, 2]))


def test_run_time_sizes_that_ask_for_groups_fail_rather_than_give_other_channels():
    function = tf.function(lambda x, sizes: tf.nn.conv2d_transpose(x, W, sizes, 2, "SAME"))
    model, _ = convert.from_function(
        function, [tf.TensorSpec([1, 3, 4, 2], name="x"), tf.TensorSpec([4], tf.int32, "sizes")]
    )
    x, sizes = random_array([1, 3, 4, 2]), np.int32([1, 5, 8, 2])
    assert_close(run(model, x=x, sizes=sizes), function(x, sizes))
    with pytest.raises(Exception, match="Reshape"):
        run(model, x=x, sizes=np.int32([1, 5, 8, 4]))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: up(x) + random_array([2, 1]),  # as long as the channels, but along the width
        lambda x: up(x) * random_array([6, 1, 1]),
        lambda x: tf.nn.bias_add(up(x), tf.reduce_mean(x, [0, 1, 2])),
        lambda x: (lambda y: (y, tf.nn.bias_add(y, random_array([2])), y * 2))(up(x)),
        lambda x: (up(x) * 3, up(-x), tf.nn.conv2d(x, W, 1, "SAME")),
        lambda x: tf.raw_ops.Conv2DBackpropInput(
            input_sizes=[5, 2], filter=W, out_backprop=x, strides=[1, 2, 2, 1], padding="SAME"
        ),
    ],
    ids=["add along width", "scale along height", "computed bias", "fan out", "shared filter", "two sizes"],
)
def test_surroundings(body):
    agree(body, [1, 3, 1, 2])


def test_bias_add_in_the_other_layout_is_not_taken_for_the_bias():
    def body(x):
        y = tf.nn.conv2d_transpose(x, W, [1, 2, 6, 2], 2, "SAME", "NCHW")
        return tf.nn.bias_add(y, random_array([2]), "NHWC")

    agree(body, [1, 2, 3, 1], xla=True)


def test_computed_channels_first_bias_of_a_1d_layer():
    def body(x):
        y = tf.nn.conv1d_transpose(x, W[0], [1, 2, 2], 2, "SAME", "NCW")
        return tf.nn.bias_add(y, x[0, :, 0], "NC...")

    agree(body, [1, 2, 1], xla=True)


def test_empty_batch_and_unknown_rank():
    agree(lambda x: up(x), None, [0, 3, 4, 2], [1, 3, 4, 2])


def test_loop_whose_tensor_grows():
    def body(x):
        invariants = tf.TensorShape([]), tf.TensorShape(ANY)
        return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, tf.tanh(up(y))), (0, x), invariants)[1]

    agree(body, ANY, [1, 2, 3, 2])


@pytest.mark.parametrize("per_channel", [False, True])
def test_fake_quantized_filter_stays_right_behind_its_dequantizer(per_channel):
    top = np.float32([1, 1.5, 2]) if per_channel else np.float32(1)

    def body(x):
        limits = {"input_min": -top, "input_max": top, "axis": 2 if per_channel else -1}
        w = tf.raw_ops.QuantizeAndDequantizeV3(
            input=random_array([3, 3, 3, 2]), num_bits=8, narrow_range=True, **limits
        )
        return up(x, w) * np.float32([1, 2, 3])

    model = agree(body, [1, 3, 4, 2])
    producers = {node.output[0]: node.op_type for node in nodes(model)}
    assert [producers[node.input[1]] for node in nodes(model) if node.op_type == "ConvTranspose"] == [
        "DequantizeLinear"
    ]
    assert "Mul" in ops(model)


def test_dilated_depthwise_follows_xla_and_warns():
    def body(x):
        return tf.nn.depthwise_conv2d_backprop_input([1, 4, 4, 2], W, x, [1] * 4, "SAME", dilations=[1, 2, 2, 1])

    with pytest.warns(CtpadWarning, match="ignores dilation"):
        agree(body, [1, 4, 4, 4], xla=True)


@pytest.mark.parametrize("opset", [9, 10, 11])
@pytest.mark.parametrize("in_cond", [False, True])
def test_tf1_frozen_graph_with_a_dynamic_batch(opset, in_cond):
    v1, x, w = tf.compat.v1, random_array([2, 3, 3, 2]), random_array([4, 4, 3, 2])
    with tf.Graph().as_default() as graph:
        image = v1.placeholder(tf.float32, [None, 3, 3, 2], "x")
        n = tf.shape(image)

        def layer(sign=1):
            return tf.nn.conv2d_transpose(image, w * sign, [n[0], n[1] * 3 + 1, n[2] * 3 + 1, 3], 3, "VALID")

        if in_cond:
            v1.disable_control_flow_v2()
        try:
            tf.identity(v1.cond(tf.reduce_max(image) > 0, layer, lambda: layer(-1)) if in_cond else layer(), "y")
        finally:
            v1.enable_control_flow_v2()
        expected = v1.Session().run("y:0", {image: x})
    model, _ = convert.from_graph_def(graph.as_graph_def(), input_names=["x:0"], output_names=["y:0"], opset=opset)
    assert_close(run(model, x), expected)
    assert not SHAPE_ARITHMETIC & set(ops(model))
    assert in_cond or ops(model) == ["Transpose", "ConvTranspose", "Transpose"]


@pytest.mark.parametrize("sizes", [(None,), (16,), (None, None), (8, 8, 8)], ids=str)
def test_unet_keeps_only_its_outer_transposes(sizes):
    shape = [None, *sizes, 1]
    model = agree(unet(sizes, width=2, depth=2), shape, [2, *[size or 12 for size in sizes], 1])
    opening = ops(model)[: ops(model).index("Conv")]
    assert opening == {1: ["Transpose"], 2: ["Unsqueeze", "Squeeze"], 3: ["Reshape"]}[len(sizes)]
    assert set(ops(model)[len(opening) : -1]) == {"Conv", "Relu", "MaxPool", "ConvTranspose", "Slice", "Concat"}


def test_generator_needs_no_transpose_after_its_dense():
    model = agree(generator(2), [None, 100], [3, 100])
    assert "Transpose" not in ops(model)[:-1] and not SHAPE_ARITHMETIC & set(ops(model))


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    "between", ["swish", "gelu", "softsign", "hard_sigmoid", "PReLU", "Softmax", "Cropping", "ZeroPadding"]
)
def test_no_layout_node_stays_between_layers(rank, between):
    shape = [None, *[5] * rank, 2]
    if between in ("Cropping", "ZeroPadding"):
        middle = getattr(L, f"{between}{rank}D")(1)
    else:
        middle = L.Activation(between) if between.islower() else getattr(L, between)()
    layers = [getattr(L, f"Conv{rank}DTranspose")(3, 3, 2, "same") for _ in range(2)]
    if between == "gelu":
        middle = L.Activation(lambda x: tf.nn.gelu(x, approximate=True))
    model = agree(stack(shape, layers[0], middle, layers[1]), shape, [2, *shape[1:]])
    assert not {"Transpose", "Squeeze", "Unsqueeze"} & set(ops(model)[1:-1])
    assert between != "Cropping" or ops(model).count("Slice") <= 2


@pytest.mark.parametrize(
    "body, signature, options, reason",
    [
        (
            lambda x: tf.nn.conv2d_transpose(x[:, ::2], W, tf.shape(x), [2, 1], "SAME", name="up"),
            ANY,
            {"opset": 9},
            "opset 10",
        ),
        (lambda x: up(tf.ones([1, 3, 3, 2]), x), [None, None, 2, 2], {}, "must be static"),
        (lambda x: tf.cast(up(tf.cast(x, tf.bfloat16), tf.cast(W, tf.bfloat16)), tf.float32), ANY, {}, "bfloat16"),
        (
            lambda x: tf.nn.conv2d_transpose(x, W, [1, 9, 8, 2], 2, "SAME", name="up"),
            [1, 3, 4, 2],
            {},
            "TensorFlow rejects",
        ),
    ],
    ids=["run-time size at opset 9", "unknown kernel", "bfloat16", "illegal size"],
)
@pytest.mark.parametrize("through_stock", [False, True])
def test_refusal_names_the_layer_and_writes_nothing(body, signature, options, reason, through_stock, tmp_path):
    function, extra = convert.from_function, {}
    if through_stock:  # whose Python API swallows the errors of handlers
        function, extra = tf2onnx.convert.from_function, {"extra_opset": [tf2onnx_ctpad.register()]}
    error, message = LayerError, f"layer 'up': .*{reason}"
    if reason == "bfloat16" and tf2onnx.__version__.startswith("1.16"):  # which refuses it while reading the graph
        error, message = ValueError, reason
    with pytest.raises(error, match=message):
        function(
            tf.function(body), [tf.TensorSpec(signature)], output_path=str(tmp_path / "m.onnx"), **options, **extra
        )
    assert not list(tmp_path.iterdir())


def test_unknown_rank_before_another_op_asks_for_a_shape():
    with pytest.raises(CtpadError, match="unknown rank"):
        convert.from_function(tf.function(lambda x: up(tf.tanh(x))), [tf.TensorSpec(None)])
