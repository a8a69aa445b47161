"""`any_size`. Each expected value comes from the same network, built by Keras at the other size."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, open_session, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, LayerError, check, convert
from tf2onnx_ctpad.cli.demo_networks import seeded
from tf_support import keras_of


@pytest.fixture(params=[3, 2])
def keras(request):
    return keras_of(request.param)


def unet(keras, size, batch=None):
    layers = keras.layers
    image = keras.Input((*size, 1), batch, name="image")
    skip = layers.Conv2D(4, 3, padding="same")(image)
    inner = keras.Sequential([keras.Input(skip.shape[1:]), layers.MaxPool2D(), layers.Conv2D(4, 3, padding="same")])
    up = layers.Conv2DTranspose(4, 3, 2, "same")(inner(skip))
    return keras.Model(image, layers.Conv2D(2, 1, name="mask")(layers.Concatenate()([up, skip])))


def shapes(model):
    return [item.shape for item in open_session(model).get_inputs()]


def test_a_unet_with_a_model_inside(keras):
    saved, other = seeded(unet(keras, (16, 16), batch=1)), unet(keras, (12, 20))
    other.set_weights(saved.get_weights())
    with warnings.catch_warnings():
        warnings.simplefilter("error", CtpadWarning)
        model, _ = convert.from_keras(saved, any_size=True)
    x = random_array([3, 12, 20, 1])
    assert shapes(model) == [["batch", "height", "width", 1]]
    assert_close(run(model, x), other(x))
    assert check(model, saved, data=x, any_size=True, before=False).passed
    assert len(check(model, saved, before=False).trials) > 1  # It is freed without the flag too.
    with pytest.raises(ValueError, match="incompatible"):  # The user's own model is as it was.
        saved(x)


def test_the_layer_that_prevents_it_is_named(keras):
    class Baked(keras.layers.Layer):
        def call(self, x):
            return tf.reshape(x, [-1, 8, 8, 2])

    class Counting(keras.layers.Layer):
        def call(self, x):
            return x / (x.shape[1] * x.shape[2])

    class Remembering(keras.layers.Layer):
        def build(self, shape):
            self.sizes = tuple(shape[1:])

        def call(self, x):
            return tf.reshape(tf.nn.avg_pool2d(tf.reshape(x, [-1, *self.sizes]), 3, 1, "SAME"), tf.shape(x))

    layers = keras.layers
    for *before, culprit in (
        [Remembering(name="culprit")],
        [layers.Reshape((-1, 2)), layers.Reshape((8, 8, -1), name="culprit")],
        [layers.Reshape((-1, 2)), layers.Reshape((-1, 8, 2), name="culprit")],
        [layers.Flatten(), layers.Dense(3, name="culprit")],
        [layers.Reshape((64, 2), name="culprit")],
        [layers.PReLU(name="culprit")],
        [Baked(name="culprit")],
        [Counting(name="culprit")],
    ):
        model = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(2, 1), *before, culprit, layers.ReLU()])
        with pytest.raises(LayerError, match="--any-size") as caught:
            convert.from_keras(model, any_size=True)
        assert caught.value.layer == "culprit"
    image = keras.Input((8, 8, 1))
    joined = layers.Concatenate()([image, layers.Resizing(8, 8, name="culprit")(layers.MaxPool2D()(image))])
    with pytest.raises(LayerError, match="'culprit'"):
        convert.from_keras(keras.Model(image, joined), any_size=True)


def test_layers_that_know_their_size_and_still_follow_the_input(keras):
    class Positions(keras.layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(name="table", shape=[1, *shape[1:]])

        def call(self, x):
            return x + tf.image.resize(self.table, tf.shape(x)[1:3])

    class Windows(keras.layers.Layer):
        def build(self, shape):
            self.unused, self.channels = shape, shape[-1]

        def call(self, x):
            return tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 4, self.channels]), 1), tf.shape(x))

    layers = keras.layers
    heads = [layers.Reshape((2, 2, -1)), layers.Softmax(), layers.Flatten()]
    for stack in ([Positions(), Windows(), layers.Reshape((-1, 8))], heads, [layers.Permute((3, 1, 2))]):
        model, _ = convert.from_keras(keras.Sequential([keras.Input((8, 8, 8)), *stack]), any_size=True)
        assert shapes(model) == [["batch", "height", "width", 8]]


def test_a_stateful_layer_keeps_the_batch(keras):
    model = keras.Sequential([keras.Input((8, 1), 1), keras.layers.GRU(2, stateful=True, name="memory")])
    with pytest.warns(CtpadWarning, match="leaves the batch.*'memory'"):
        assert shapes(convert.from_keras(model, any_size=True)[0]) == [[1, "length", 1], [1, 2]]


def test_it_is_tried_at_sizes_that_it_takes(keras):
    layers = keras.layers
    image, hint, other = keras.Input((20, 20, 1)), keras.Input((10, 10, 1)), keras.Input((18, 18, 1))
    hinted = keras.Model([image, hint], layers.Concatenate()([image, layers.UpSampling2D()(hint)]))
    ninths = keras.Model(other, layers.Concatenate()([other, layers.UpSampling2D(9)(layers.MaxPool2D(9)(other))]))
    for source, first in ((hinted, [1, 40, 40, 1]), (ninths, [1, 36, 36, 1]), (unet(keras, (32, 32)), [1, 64, 64, 1])):
        report = check(convert.from_keras(source, any_size=True)[0], source, any_size=True, before=False)
        assert report.passed and first in report.trials[0].values() and len(report.trials) > 1


def test_what_counts_as_spatial(keras):
    layers = keras.layers

    def freed(shape, *stack, **options):
        model = keras.Sequential([keras.Input(shape, name="x"), *stack])
        return shapes(convert.from_keras(model, any_size=True, verify=False, **options)[0])[0]

    assert freed((20, 8), layers.Conv1D(2, 3)) == ["batch", "length", 8]
    assert freed((20,), layers.Lambda(lambda x: x[..., None]), layers.Conv1D(2, 3)) == ["batch", "length"]
    assert freed((2, 8, 8), layers.Conv2D(2, 3, data_format="channels_first")) == ["batch", 2, "height", "width"]
    across_rows = layers.Permute((2, 3, 1)), layers.Dense(2)
    assert freed((8, 8, 1), *across_rows, shape_override={"x": [-1, 8, -1, 1]}) == ["batch", 8, "width", 1]
    with pytest.warns(CtpadWarning, match="only the batch, since the layer 'first'"):
        assert freed((20,), layers.Dense(2, name="first")) == ["batch", 20]
    with pytest.warns(CtpadWarning, match="keeps its size.*'last'"):
        freed((8, 8, 1), layers.Conv2D(2, 3), layers.Resizing(8, 8, name="last"))


def test_the_command(cli, tmp_path):
    seeded(unet(keras_of(3), (16, 16))).save(tmp_path / "m.keras")
    arguments = ("convert", tmp_path / "m.keras", "-o", tmp_path / "m.onnx")
    out = cli(*arguments, "--any-size").out
    assert "It ran at image=[1, 32, 32, 1]; image=[2, 64, 32, 1]" in out and "multiple of 2 for the height and" in out
    assert "frees nothing" in cli(*arguments, "--inputs", "image[-1,-1,-1,1]").err
    assert not cli(*arguments, "--any-size", "--inputs", "image[-1,48,24,1]").err
    assert run(tmp_path / "m.onnx", np.zeros((2, 48, 24, 1), np.float32)).shape == (2, 48, 24, 2)


def test_a_size_that_build_stores_in_a_layer_without_a_config(keras):
    class Mean(keras.layers.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def build(self, shape):
            self.count = shape[1] * shape[2]
            super().build(shape)

        def call(self, x):
            return self.inner(x - tf.reduce_sum(x, (1, 2), keepdims=True) / self.count)

    image = keras.Input((8, 8, 1))
    with pytest.raises(LayerError, match="stores that size"):
        convert.from_keras(keras.Model(image, Mean(lambda x: x * 2)(image)), any_size=True)


def test_a_layer_that_resizes_only_where_shapes_differ(keras):
    def built(differ, size):
        class Match(keras.layers.Layer):
            def call(self, x, like):
                return tf.image.resize(x, tf.shape(like)[1:3]) if differ(x.shape, like.shape) else x

        image = keras.Input((*size, 1))
        return keras.Model(image, Match()(keras.layers.UpSampling2D()(keras.layers.MaxPool2D()(image)), image))

    def by_shapes(first, second):
        return first[1:3] != second[1:3]

    model, _ = convert.from_keras(built(by_shapes, (16, 16)), any_size=True)
    for x in (random_array([1, 9, 21, 1]), random_array([1, 8, 20, 1])):
        assert_close(run(model, x), built(by_shapes, x.shape[1:3])(x))
    with pytest.raises(CtpadError, match="something else at the size"):
        convert.from_keras(built(lambda first, second: first[1] != second[1], (16, 16)), any_size=True)


def test_a_subclass_after_predict(keras):
    layers = keras.layers

    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.down = keras.Sequential([keras.Input((16, 16, 1)), *(layers.Conv2D(n, 3, 2, "same") for n in (16, 8))])
            self.up = keras.Sequential(
                [*(layers.Conv2DTranspose(n, 3, 2, "same") for n in (8, 16)), layers.Conv2D(1, 1)]
            )

        def call(self, x):
            return self.up(self.down(x))

    model = Autoencoder()
    model.predict(random_array([3, 16, 16, 1]), verbose=0)
    converted, _ = convert.from_keras(model, any_size=True)
    assert run(converted, random_array([1, 24, 8, 1])).shape == (1, 24, 8, 1)


def test_a_comparison_of_shapes_behind_a_transposed_convolution(keras):
    """TensorFlow infers no size there, so the plain trace fails only when it runs."""

    class Join(keras.layers.Layer):
        def call(self, x, skip):
            return skip + (tf.image.resize(x, tf.shape(skip)[1:3]) if x.shape != skip.shape else x)

    layers = [keras.layers.MaxPool2D(), keras.layers.Conv2DTranspose(1, 3, 2, "same"), Join()]

    def network(x):
        return layers[2](layers[1](layers[0](x)), x)

    image = keras.Input((16, 16, 1))
    model, _ = convert.from_keras(keras.Model(image, network(image)), any_size=True)
    x = tf.constant(random_array([1, 9, 21, 1]))
    assert_close(run(model, x.numpy()), network(x))
