"""The faults of stock tf2onnx beside a transposed convolution, each in its whole kind, and through the plugin too."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import open_session, ops
from tf2onnx_ctpad import CtpadWarning, LayerError
from tf_support import agree, converted, keras_of, stacked, up

FIXED, ANY = [1, 4, 6, 2], [None, None, None, 2]
SIZES = [1, 4, 6, 2], [2, 3, 5, 2]
W = random_array([3, 3, 2, 2], 1)
both_ways = pytest.mark.parametrize("plugin", [False, True], ids=["ours", "plugin"])


@both_ways
@pytest.mark.parametrize("rank, version", [(1, 2), (2, 2), (3, 2), (2, 3)])
def test_batch_statistics(rank, version, plugin):
    keras = keras_of(version)
    norm, shape = keras.layers.BatchNormalization(), [None, *[3] * rank, 2]
    body = stacked(keras, shape, lambda x: norm(x, training=True))
    agree(
        lambda x: body(up(x)[(slice(None), *[slice(3)] * rank)]), shape, [1, *shape[1:]], [3, *shape[1:]], plugin=plugin
    )


@pytest.mark.parametrize("factor", [1.0, 0.2])
def test_the_statistics_that_batch_normalisation_gives_back(factor):
    operands = [random_array([2], seed) + 2 for seed in range(4)]
    agree(lambda x: tf.compat.v1.nn.fused_batch_norm(x, *operands, exponential_avg_factor=factor), ANY, *SIZES)


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize("method", ["area", "nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [[3, 5], [4, 4], [16, 36], [21, 7]], ids=str)
def test_resize_at_fixed_sizes(method, size, opset):
    agree(lambda x: tf.image.resize(up(x), size, method), FIXED, opset=opset)


@pytest.mark.parametrize("method", ["area", "nearest", "bilinear"])
def test_resize_at_any_size(method):
    agree(lambda x: tf.image.resize(up(x), tf.shape(x)[1:3] + 1, method), ANY, *SIZES, [1, 5, 9, 2], plugin=True)


@pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.17"), reason="its optimiser gives a cubic Resize a layout that it cannot run"
)
def test_bicubic_at_any_size():
    agree(lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2, "bicubic"), ANY, *SIZES)
    agree(lambda x: tf.image.resize(x, [7, 11], "bicubic"), ANY, *SIZES)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "area"])
def test_resize_of_float16(method):
    agree(lambda x: tf.image.resize(tf.cast(x, tf.float16), [8, 12], method), FIXED, limit=1e-3)


CASES = {
    "add along the height": lambda x: tf.nn.conv2d(up(x), W, 4, "SAME")[:, :2] + random_array([2, 1, 1]),
    "pad, then dilated": lambda x: tf.nn.atrous_conv2d(tf.pad(up(x), [[0, 0], [1, 2], [0, 1], [0, 0]]), W, 2, "SAME"),
    "pad, then explicit": lambda x: tf.nn.conv2d(
        tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), W, 1, [[0, 0], [2, 0], [0, 1], [0, 0]]
    ),
    "slice to a run-time end": lambda x: (y := up(x[:, 0]))[:, : tf.shape(y)[1] - 1],
    "constant of higher rank": lambda x: up(x) + random_array([2, 1, 1, 1, 2]),
    "dense, then broadcast": lambda x: up(
        tf.reshape(x[:1, 0, 0] @ random_array([2, 8]), [1, 4, 2])[None][0] * random_array([3, 1, 4, 1])
    ),
    "short max pool": lambda x: tf.nn.max_pool1d(up(x[:, 0]), 1, 2, "SAME"),
    "short average pool": lambda x: tf.nn.avg_pool2d(up(x), [3, 2], [4, 3], "SAME"),
    "short convolution": lambda x: tf.nn.conv2d(up(x), W[:1], [4, 2], "SAME"),
    "patches": lambda x: up(tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 2, 1], [1] * 4, "SAME")),
    "NaN in the other branch": lambda x: tf.where(x > 0, tf.sqrt(x), 0.0),
    "another tensor's batch": lambda x: tf.reshape(tf.concat([x, x], 0), [tf.shape(x)[0], -1]),
    "rounding to float16": lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32) - x,
}


@both_ways
@pytest.mark.parametrize("name", CASES)
def test_surroundings(name, plugin):
    agree(CASES[name], FIXED, plugin=plugin)
    agree(CASES[name], ANY, [1, 4, 6, 2], [2, 4, 5, 2], plugin=plugin)


@both_ways
def test_a_captured_tensor_is_no_input(plugin):
    gain = tf.constant(random_array([2]))
    assert [value.name for value in agree(lambda x: up(x) * gain, FIXED, plugin=plugin).graph.input] == ["x"]


@pytest.mark.parametrize("opset", [9, 15])
def test_negative_integers(opset):
    def body(x):
        n = tf.cast(x * 20, tf.int32)
        return n % 3, n // 3, n % -4, n // -4, tf.one_hot(n, 5, axis=1), tf.one_hot(n, 3, 2.0, -1.0)

    agree(lambda x: [tf.cast(value, tf.float32) for value in body(x)], FIXED, opset=opset)


@pytest.mark.parametrize("options", [{"narrow_range": True}, {"num_bits": 4}], ids=str)
def test_large_weights_that_were_trained_for_quantization(options):
    weights = tf.Variable(random_array([3, 3, 2, 64]))
    quantize = tf.quantization.fake_quant_with_min_max_vars
    agree(lambda x: tf.nn.conv2d(x, quantize(weights, -1.0, 1.0, **options), 1, "SAME"), FIXED)


def test_pooling_over_channels_is_refused():
    with pytest.raises(LayerError, match="pools over the batch or the channels"):
        converted(lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"), FIXED)


def draws(model, shape, runs=2):
    session = open_session(model)
    return [session.run(None, {"x": np.ones(shape, np.float32)})[0] for _ in range(runs)]


@both_ways
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("shape", [[1, 64, 64, 2], ANY], ids=["fixed", "any"])
def test_dropout_draws_anew(version, shape, plugin):
    dropout = keras_of(version).layers.Dropout(0.25)
    first, second = draws(converted(lambda x: dropout(x, training=True), shape, plugin), [1, 64, 64, 2])
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.03 and abs((first != second).mean() - 0.375) < 0.04


def generator_draw(shape, generator=[]):  # noqa: B006
    with tf.init_scope():
        generator[:] = generator or [tf.random.Generator.from_seed(1)]
    return generator[0].normal(shape)


@pytest.mark.parametrize(
    "draw",
    [
        lambda shape: tf.random.normal(shape, 1, 2),
        lambda shape: tf.random.normal(shape) - tf.random.normal(shape),
        lambda shape: tf.random.uniform(shape, -1, 3),
        lambda shape: tf.cast(tf.random.uniform(shape, -2, 2, tf.int32), tf.float32),
        tf.random.truncated_normal,
        generator_draw,
    ],
    ids=["normal", "two draws", "uniform", "integers", "truncated", "generator"],
)
def test_draws_have_tensorflows_mean_and_spread(draw):
    first, second = draws(converted(lambda x: x + draw(x.shape), [200, 200]), [200, 200])
    expected = 1 + draw([200, 200]).numpy()
    assert (first != second).mean() > 0.7
    np.testing.assert_allclose([first.mean(), first.std()], [expected.mean(), expected.std()], atol=0.08)


def test_a_fixed_stateless_seed_stays_fixed():
    assert "RandomNormal" not in ops(agree(lambda x: x + tf.random.stateless_normal(FIXED, [1, 2]), FIXED))


@both_ways
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channels_first_ends(rank, plugin):
    shape = [1, *[3, 4, 5][:rank], 2]
    model = converted(up, shape, plugin, inputs_as_nchw=["x"], outputs_as_nchw=["Identity:0"])
    x = random_array(shape)
    actual = open_session(model).run(None, {"x": np.moveaxis(x, -1, 1)})[0]
    np.testing.assert_allclose(np.moveaxis(actual, 1, -1), up(tf.constant(x)), atol=1e-5)
    assert ops(model) == ["ConvTranspose", "Slice"]


@both_ways
def test_a_name_that_matches_nothing_lists_the_real_ones(plugin):
    with pytest.warns(CtpadWarning, match="'image', which matches nothing. The inputs are: x"):
        converted(up, FIXED, plugin, inputs_as_nchw=["image"])


@pytest.mark.parametrize("opset", [9, 10])
def test_bilinear_can_shrink_at_any_size_in_old_opsets(opset):
    agree(lambda x: tf.compat.v1.image.resize_bilinear(x, [2, 7]), ANY, *SIZES, opset=opset)


@pytest.mark.parametrize("name", ["short max pool", "short average pool", "short convolution"])
def test_a_short_window_at_opset_9(name):
    agree(CASES[name], ANY, *([1, size, size + 1, 2] for size in range(1, 6)), opset=9)
