"""State as inputs and outputs, against the source called several times in a row."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, run, sampled, stream
from tf2onnx_ctpad import check, convert
from tf_support import keras_of, up

SHAPE = [1, 4, 2]
CHUNKS = [random_array(SHAPE, seed) for seed in range(5)]


class Vocoder(tf.Module):
    def __init__(self):
        self.tail = tf.Variable(random_array([1, 2, 2], 9), name="tail")
        self.gain = tf.Variable(2.0, name="gain")  # only read
        self.calls = tf.Variable(0.0, name="calls")  # the outputs do not depend on it

    @tf.function(input_signature=[tf.TensorSpec(SHAPE, name="x")], autograph=False)
    def __call__(self, x):
        joined = tf.concat([self.tail, x], 1)
        self.tail.assign(joined[:, -2:] + 0.5 * joined[:, :2])
        self.calls.assign_add(1.0)
        return up(joined) * self.gain


def assert_follows(model, source):
    for actual, chunk in zip(stream(model, CHUNKS), CHUNKS, strict=True):
        assert_close(actual, source(chunk))


@pytest.fixture
def saved(tmp_path):
    module = Vocoder()
    tf.saved_model.save(module, str(tmp_path / "saved"), module.__call__)
    return tmp_path / "saved"


def test_a_function():
    module = Vocoder()
    model, _ = convert.from_function(module.__call__)
    assert [value.name for value in model.graph.input] == ["x", "state.tail"]
    assert [value.name for value in model.graph.output][1:] == ["state.tail.next"]
    assert check(model, module.__call__).passed
    assert_follows(model, module)  # which also shows that the variables got their values back


@pytest.mark.parametrize("kind", ["saved model", "tflite"])
def test_from_the_command_line(kind, saved, cli, tmp_path):
    source, output = saved, tmp_path / "m.onnx"
    if kind == "tflite":
        source = tmp_path / "m.tflite"
        source.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(saved)).convert())
    assert cli("convert", source, "-o", output).code == 0
    assert_follows(onnx.load(output), Vocoder())
    assert cli("check", output, source).code == 0


def test_check_sees_frozen_state_and_state_that_is_wrong(saved):
    frozen, _ = convert.from_saved_model(saved, state_as_io=False)
    assert not check(frozen, saved, before=False).passed
    model, _ = convert.from_saved_model(saved)
    (last,) = (node for node in model.graph.node if "state.tail.next" in node.output)
    last.output[0] = "right"
    model.graph.node.append(onnx.helper.make_node("Neg", ["right"], ["state.tail.next"]))
    assert not check(model, saved, before=False).passed


@pytest.mark.parametrize("version", sampled([3, 2], 1))
@pytest.mark.parametrize("layer, states", [("LSTM", 2), ("GRU", 1), ("SimpleRNN", 1)])
def test_stateful_keras_layers(layer, states, version):
    keras = keras_of(version)
    keras.utils.set_random_seed(0)
    value = first = keras.Input(SHAPE[1:], 1)
    for _ in range(2):
        value = getattr(keras.layers, layer)(3, stateful=True, return_sequences=True)(value)
    source = keras.Model(first, keras.layers.Conv1DTranspose(2, 3, 2, "same")(value))
    model, _ = convert.from_keras(source)
    assert len(model.graph.input) == 1 + 2 * states
    assert_follows(model, source)


def test_a_counter_that_is_read_after_its_update():
    step = tf.Variable(np.int32(3), name="step")
    function = tf.function(lambda x: x * tf.cast(step.assign_add(2), tf.float32), autograph=False)
    model, _ = convert.from_function(function, [tf.TensorSpec(SHAPE)])
    assert_follows(model, function)


def fading_frames():
    calls = tf.Variable(0.0, name="calls")

    def body(x):
        frames = tf.signal.irfft(tf.complex(x, -x), [2]) * tf.minimum(1.0, 2.0 - calls / 2)
        calls.assign_add(1.0)
        return tf.signal.overlap_and_add(frames, 1)

    return body


def counting_by_shape():
    cache = tf.Variable(np.zeros((1, 0, 2), "f"), shape=[1, None, 2], name="cache")

    def body(x):
        position = tf.cast(tf.shape(cache)[1], tf.float32)
        cache.assign(tf.concat([cache, x], 1))
        return x + position

    return body


@pytest.mark.parametrize("make", [fading_frames, counting_by_shape])
def test_state_that_looks_like_a_constant_at_first(make):
    function = tf.function(make(), input_signature=[tf.TensorSpec(SHAPE, name="x")], autograph=False)
    assert_follows(convert.from_function(function)[0], function)


def test_a_plain_session_cannot_forget_the_state():
    source = Vocoder()
    model, _ = convert.from_function(source.__call__)
    with pytest.raises(ValueError, match=r"state\.tail"):
        run(model, CHUNKS[0])


def test_a_checkpoint_with_state_is_frozen_only_on_purpose(cli, refused, tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        total = tf.compat.v1.get_variable("total", initializer=np.ones(2, "f"), use_resource=False)
        with tf.control_dependencies([tf.compat.v1.assign_add(total, tf.ones(2))]):
            tf.multiply(tf.compat.v1.placeholder(tf.float32, [2], "x"), total, "y")
        session.run(total.initializer)
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "model"))
    assert "--no-state-as-io" in refused(
        "convert", tmp_path / "model.meta", "--outputs", "y:0", "-o", tmp_path / "m.onnx"
    )
    assert not (tmp_path / "m.onnx").exists()
