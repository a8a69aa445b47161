"""Activations, grouped convolutions, draws and resizes that stock cannot convert."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, open_session, ops, run
from tf2onnx_ctpad import CtpadError, convert
from tf_support import agree, converted, keras_of, stacked, up

FIXED, ANY = [1, 4, 6, 2], [None, None, None, 2]
SIZES = [1, 4, 6, 2], [2, 3, 5, 2]
both_ways = pytest.mark.parametrize("plugin", [False, True], ids=["ours", "plugin"])


@both_ways
@pytest.mark.parametrize("version", [None, 2, 3], ids=["tf.nn", "keras 2", "keras 3"])
def test_gelu_is_the_form_that_onnxruntime_fuses(version, plugin, tmp_path):
    gelu = keras_of(version).activations.gelu if version else tf.nn.gelu
    model = agree(lambda x: gelu(3 * up(x)), ANY, *SIZES, plugin=plugin)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    assert "Erf" in ops(model) and b"Gelu" in (tmp_path / "fused.onnx").read_bytes()


@both_ways
@pytest.mark.parametrize("function", [tf.math.expm1, tf.math.log1p, tf.math.erfc], ids=["expm1", "log1p", "erfc"])
def test_each_element_is_accurate(function, plugin):
    x = np.float32([0, 1e-30, -1e-12, 1e-7, -3e-6, 1e-3, -0.02, 0.4, -0.9, -1, -2, 3, 8, 80, 200, np.inf, np.nan])
    expected = function(x.astype(np.float64)).numpy().astype(np.float32)
    np.testing.assert_allclose(run(converted(function, [None], plugin), x), expected, rtol=2e-5)


@both_ways
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_keras_argmax_tells_the_zeros_apart(name, plugin):
    function = getattr(keras_of(3).ops, name)
    x = np.float32(
        [[0.0, -0.0, -1], [-0.0, 0.0, -1], [-0.0, 0.0, 1], [0.0, -0.0, 1], [2, 2, -3], *random_array([9, 3])]
    )
    model = converted(lambda x: function(x, -1), [None, 3], plugin)
    np.testing.assert_array_equal(run(model, x), function(x, -1))


@both_ways
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_grouped_convolutions(rank, version, plugin):
    keras, shape = keras_of(version), [*[None] * (rank + 1), 4]
    body = stacked(keras, shape, getattr(keras.layers, f"Conv{rank}D")(6, 3, 2, "same", groups=2))
    model = agree(body, shape, [1, *[4] * rank, 4], [2, *[5] * rank, 4], plugin=plugin)
    assert ops(model).count("Conv") == 1


def test_a_compiled_call_in_a_graph_def():
    inner = tf.function(lambda x: tf.tanh(up(x)), jit_compile=True, autograph=False)
    with tf.Graph().as_default() as graph:
        tf.identity(inner(tf.compat.v1.placeholder(tf.float32, FIXED, "x")), "y")
    model, _ = convert.from_graph_def(graph.as_graph_def(), input_names=["x:0"], output_names=["y:0"])
    assert_close(run(model, random_array(FIXED)), inner(random_array(FIXED)))


@both_ways
@pytest.mark.parametrize("kind, mean, spread", [("normal", 1, 2), ("uniform", 1.5, 12**-0.5), ("dropout", 1, 0.5)])
def test_seeded_draws_of_keras(kind, mean, spread, plugin):
    random = keras_of(3).random
    seed = random.SeedGenerator(1)

    def body(x):
        if kind == "dropout":
            return random.dropout(x, 0.2, seed=seed)
        return getattr(random, kind)(tf.shape(x), 1, 2, seed=seed)

    session = open_session(converted(body, [None, 2], plugin))
    first, second = (session.run(None, {"x": np.ones([20000, 2], np.float32)})[0] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((mean, spread), abs=0.06) and (first != second).any()


@pytest.mark.parametrize("version", [2, 3])
def test_augmentation_is_off_in_a_saved_model(version, tmp_path):
    keras = keras_of(version)
    layers = keras.layers
    augmenting = [layers.RandomFlip(), layers.RandomRotation(0.2), layers.GaussianNoise(1), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input(FIXED[1:]), *augmenting, layers.Conv2DTranspose(2, 3, 2, "same")])
    for training in (True, False):
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", partial(model, training=training), [tf.TensorSpec(FIXED, name="x")])
        archive.write_out(str(tmp_path / str(training)))
    with pytest.raises(CtpadError, match="augmentation layer was saved switched on"):
        convert.from_saved_model(tmp_path / "True")
    result, x = convert.from_saved_model(tmp_path / "False")[0], random_array(FIXED)
    assert_close(run(result, x), model(x, training=False))
    assert not any("Random" in op for op in ops(result))


@pytest.mark.parametrize("size", [[3, 5], [19, 7]], ids=str)
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"])
def test_resize_kernels(method, antialias, size):
    agree(lambda x: tf.image.resize(up(x), size, method, antialias=antialias), [None, *FIXED[1:]], FIXED, plugin=True)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic", "area", "lanczos3"])
def test_resize_of_float16(method):
    agree(lambda x: tf.image.resize(tf.cast(x, tf.float16), [7, 9], method), FIXED, limit=1e-3)


def test_a_handler_of_the_user_comes_first():
    def as_negation(ctx, node, name, args):
        node.type = "Neg"

    model = converted(tf.nn.gelu, [3], custom_op_handlers={op: (as_negation, []) for op in ("Erf", "Erfc")})
    assert "Neg" in ops(model) and "Erf" not in ops(model)


def test_an_opset_is_advised_only_if_it_helps():
    with pytest.raises(CtpadError, match="converts with --opset 18"):
        converted(lambda x: tf.bitwise.bitwise_and(tf.cast(x, tf.int32), 5), [3])
    agree(lambda x: tf.bitwise.bitwise_and(tf.cast(9 * x, tf.int32), 5), [9], opset=18)
    with pytest.raises(CtpadError, match=r"Lgamma.*No opset helps"):
        converted(tf.math.lgamma, [3])
