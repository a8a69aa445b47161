"""Recurrent layers become one node where cuDNN has it, and stay a lean loop on the GPU where it does not."""

import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, nodes, ops, run, stream
from tf2onnx_ctpad import convert, fix
from tf2onnx_ctpad.cli.demo_networks import seeded
from tf_support import agree, converted, keras_of, stacked

ANY, SHAPES = [None, None, 3], ([1, 5, 3], [3, 2, 3], [2, 1, 3])
LAYOUT = {"Transpose", "Squeeze", "Unsqueeze", "Reshape", "Slice", "Concat", "Gather", "Identity"}
LAYERS = {
    "sequence": lambda L, kind: kind(4, return_sequences=True),
    "last step": lambda L, kind: kind(4, use_bias=False),
    "states": lambda L, kind: kind(4, return_sequences=True, return_state=True),
    "backwards": lambda L, kind: kind(4, return_sequences=True, go_backwards=True),
    "dropout": lambda L, kind: kind(4, dropout=0.2, recurrent_dropout=0.2),
    "bidirectional": lambda L, kind: L.Bidirectional(kind(4, return_sequences=True)),
    "bidirectional, last step": lambda L, kind: L.Bidirectional(kind(4), merge_mode="sum"),
}


def recurrent_ops(model):
    return [op for op in ops(model) if op in ("LSTM", "GRU", "RNN", "Loop")]


@pytest.mark.parametrize(
    "version, signature",
    [(3, ANY), (2, ANY), pytest.param(3, SHAPES[0], marks=pytest.mark.sweep)],
    ids=["Keras 3", "Keras 2", "fixed"],
)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_node(name, kind, version, signature):
    keras = keras_of(version)
    body = stacked(keras, signature, LAYERS[name](keras.layers, getattr(keras.layers, kind)))
    model = agree(body, signature, *(SHAPES if signature is ANY else [signature]), plugin=name == "states")
    assert recurrent_ops(model) == [kind] and set(ops(model)) <= {kind, "Add", *LAYOUT}
    assert name != "bidirectional" or len(ops(model)) == 5 + (signature is ANY)  # A view refuses an empty input.


def test_layers_that_cudnn_lacks_stay_on_the_gpu_as_loops(place):
    keras = keras_of(3)
    layers = [keras.layers.GRU(4, reset_after=False), keras.layers.LSTM(4, "relu"), keras.layers.GRU(4)]
    models = [agree(stacked(keras, ANY, layer), ANY, *SHAPES) for layer in layers]
    assert list(map(recurrent_ops, models)) == [["Loop"], ["Loop"], ["GRU"]]
    assert [answer.copies for answer in place(*models)] == [0, 0, 0]


@pytest.mark.sweep
def test_a_bidirectional_gru_in_a_tflite_file(tmp_path):
    keras = keras_of(2)
    layer = keras.layers.Bidirectional(keras.layers.GRU(4, return_sequences=True))
    source, x = seeded(keras.Sequential([keras.Input([5, 3], 2), layer])), random_array([2, 5, 3])
    (tmp_path / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(source).convert())
    model, _ = convert.from_tflite(str(tmp_path / "m.tflite"))
    assert recurrent_ops(model) == ["GRU"]
    assert_close(run(model, x), source(x))


def test_a_first_state_that_is_an_input():
    keras = keras_of(3)
    inputs = [keras.Input(shape, name=name) for name, shape in (("x", [None, 3]), ("h", [4]), ("c", [4]))]
    source = seeded(keras.Model(inputs, keras.layers.LSTM(4)(inputs[0], initial_state=inputs[1:])))
    model, _ = convert.from_keras(source)
    x, h, c = map(random_array, ([2, 5, 3], [2, 4], [2, 4]), range(3))
    assert recurrent_ops(model) == ["LSTM"]
    assert_close(run(model, x, h=h, c=c), source([x, h, c]))


W, R, B = random_array([3, 12], 1), random_array([4, 12], 2), random_array([12], 3)


def gru_cell(x, h, gate=tf.sigmoid, mix=lambda z, h, n: (1 - z) * h + z * n, reset=lambda r, value: r * value):
    fed, kept = tf.split(x @ W + B, 3, -1), tf.split(h @ R, 3, -1)
    return mix(gate(fed[0] + kept[0]), h, tf.tanh(fed[2] + reset(gate(fed[1] + kept[1]), kept[2])))


def by_hand(cell=gru_cell, step=lambda x, t: x[:, t], count=lambda x: tf.shape(x)[1], output=lambda h: h, start=0):
    def body(x):
        def advance(t, h, sequence):
            h = cell(step(x, t), h)
            return t + 1, h, sequence.write(t - start, output(h))

        first = [start, tf.fill([tf.shape(x)[0], 4], 0.1), tf.TensorArray(tf.float32, count(x) - start)]
        _, last, sequence = tf.while_loop(lambda t, *_: t < count(x), advance, first)
        return last, sequence.stack()

    return body


def joined_lstm(x):
    kernel = random_array([7, 16], 4)

    def advance(states, step):
        i, g, f, o = tf.split(tf.concat([step, states[1]], 1) @ kernel, 4, 1)
        c = states[0] * tf.sigmoid(f + 1) + tf.tanh(g) * tf.sigmoid(i)
        return c, tf.tanh(c) * tf.sigmoid(o)

    return tf.scan(advance, tf.transpose(x, [1, 0, 2]), (tf.zeros([tf.shape(x)[0], 4]),) * 2)[1]


@pytest.mark.parametrize(
    "body, expected",
    [
        (by_hand(), "GRU"),
        (by_hand(lambda x, h: gru_cell(x, h, mix=lambda z, h, n: n + z * (h - n))), "GRU"),
        (by_hand(step=lambda x, t: tf.gather(x, tf.shape(x)[1] - 1 - t, axis=1)), "GRU"),
        (by_hand(lambda x, h: tf.tanh(x @ W[:, :4] + h @ R[:, :4])), "RNN"),
        (joined_lstm, "LSTM"),
    ],
    ids=["GRU", "another mix", "backwards", "plain", "LSTM with one kernel"],
)
def test_cells_written_by_hand(body, expected):
    assert recurrent_ops(agree(body, ANY, *SHAPES)) == [expected]


NEAR_MISSES = {
    "one step fewer": by_hand(count=lambda x: tf.shape(x)[1] - 1),
    "from the second step": by_hand(start=1),
    "always the first step": by_hand(step=lambda x, t: x[:, 0]),
    "every step twice": by_hand(step=lambda x, t: x[:, t // 2]),
    "another output": by_hand(output=lambda h: h * 2),
    "another gate": by_hand(lambda x, h: gru_cell(x, h, gate=tf.nn.softsign)),
    "a leak": by_hand(lambda x, h: gru_cell(x, h, mix=lambda z, h, n: (0.99 - z) * h + z * n)),
    "a scaled reset": by_hand(lambda x, h: gru_cell(x, h, reset=lambda r, value: r * value * 2)),
    "a clipped state": by_hand(lambda x, h: gru_cell(x, tf.clip_by_value(h, -0.1, 0.1))),
    "a bias for each sample": by_hand(lambda x, h: gru_cell(x + tf.reduce_mean(x, 0), h)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_a_loop(name):
    assert recurrent_ops(agree(NEAR_MISSES[name], ANY, *SHAPES[:2])) == ["Loop"]


def test_a_backward_layer_that_reads_the_forward_one_stays_apart():
    keras = keras_of(3)
    x = keras.Input(ANY[1:])
    sequence, state = keras.layers.GRU(4, return_sequences=True, return_state=True)(x)
    source = seeded(keras.Model(x, [sequence, keras.layers.GRU(4, go_backwards=True)(x, initial_state=state)]))
    assert recurrent_ops(agree(source, ANY, *SHAPES)) == ["GRU", "GRU"]


def exported_on_a_gpu(source, path, is_cuda_build=True):
    info = {"is_cuda_build": is_cuda_build, "is_rocm_build": not is_cuda_build}
    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True),
        mock.patch.object(tf.sysconfig, "get_build_info", lambda: info),
    ):
        source.export(str(path), verbose=False)
    assert b"CudnnRNNV3" in (path / "saved_model.pb").read_bytes()
    return path


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("name, is_cuda_build", [("sequence", False), ("backwards", True), ("bidirectional", True)])
def test_a_model_that_was_exported_on_a_gpu(name, kind, is_cuda_build, cli, tmp_path):
    keras = keras_of(3)
    layer = LAYERS[name](keras.layers, getattr(keras.layers, kind))
    source = seeded(keras.Sequential([keras.Input(ANY[1:]), layer]))
    result = cli("convert", exported_on_a_gpu(source, tmp_path / "m", is_cuda_build), "-o", tmp_path / "m.onnx")
    assert result.code == 0 and "Verified against TensorFlow" in result.out and "written out" in result.out
    model = onnx.load(tmp_path / "m.onnx")
    assert recurrent_ops(model) == [kind] and len(ops(model)) <= 6
    for x in map(random_array, SHAPES):
        assert_close(run(model, x), source(x))


def test_a_masked_and_a_stateful_model_that_were_exported_on_a_gpu(cli, tmp_path):
    keras = keras_of(3)
    masked = seeded(keras.Sequential([keras.Input(ANY[1:]), keras.layers.Masking(), keras.layers.GRU(4)]))
    model, _ = convert.from_saved_model(exported_on_a_gpu(masked, tmp_path / "masked"))
    x = random_array([2, 5, 3]) * (np.arange(5) < [[5], [2]])[..., None].astype(np.float32)
    assert_close(run(model, x), masked(x))

    stateful = seeded(keras.Sequential([keras.Input([2, 3], 1), keras.layers.LSTM(4, stateful=True)]))
    path = exported_on_a_gpu(stateful, tmp_path / "stateful")
    result = cli("convert", path, "-o", tmp_path / "m.onnx", "--state-as-io")
    assert result.code == 0 and "Verified" in result.out
    chunks = [random_array([1, 2, 3], seed) for seed in range(3)]
    for actual, chunk in zip(stream(tmp_path / "m.onnx", chunks), chunks, strict=True):
        assert_close(actual, stateful(chunk))


def test_a_keras_model_converts_the_same_where_tensorflow_sees_a_gpu():
    keras = keras_of(3)
    source = seeded(keras.Sequential([keras.Input(ANY[1:]), keras.layers.GRU(4)]))
    with mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True):
        models = convert.from_keras(source)[0], converted(source, ANY, plugin=True)
    assert source.layers[0].use_cudnn == "auto"
    for model in models:
        assert_close(run(model, x := random_array(SHAPES[0])), source(x))
        assert ops(model) == ["Transpose", "Reshape", "GRU", "Squeeze"]


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_an_empty_input_is_an_error_and_does_not_end_the_process(layer, tmp_path):
    keras = keras_of(3)
    model = converted(stacked(keras, ANY, getattr(keras.layers, layer)(3)), ANY)
    assert fix(fix(model, fold=True), fold=True) == fix(model, fold=True) and fix(model) == model
    onnx.save(model, tmp_path / "m.onnx")
    code = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
for shape in ((0, 5, 3), (2, 0, 3)):
    try:
        session.run(None, {"x": numpy.zeros(shape, "f")})
    except Exception as error:
        print("must_not_be_empty" in str(error))
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout.split()) == (0, ["True", "True"])


def test_one_first_state_for_the_whole_batch():
    w, u = random_array([3, 4]), random_array([4, 4], 1) * 0.3

    def body(x):
        def step(i, h):
            return i + 1, tf.tanh(x[i] @ w + h @ u)

        shapes = (tf.TensorShape([]), tf.TensorShape([None, 4]))
        return tf.while_loop(lambda i, h: i < tf.shape(x)[0], step, (0, tf.tanh(x[0, :1] @ w)), shapes)[1]

    agree(body, [None, None, 3], [5, 3, 3], [2, 1, 3])


@pytest.mark.parametrize("version", [2, 3])
def test_no_initializer_is_left_unused(version):
    keras = keras_of(version)
    model = converted(stacked(keras, [1, None, 4], keras.layers.LSTM(3)), [None, None, 4])
    assert {tensor.name for tensor in model.graph.initializer} <= {name for node in nodes(model) for name in node.input}
